import random
from itertools import pairwise

import pytest
from helpers import MINILM
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rewardhub.errors import InputError
from rewardhub.lab.policy import make_tokenizer
from rewardhub.text.align import Aligner
from rewardhub.text.steps import locate, split


def sentencepiece():
    """Built as Llama's is: a marker for spaces, and a token for each byte."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", *"abx.", "▁a", "▁b", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁")]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


@pytest.fixture(scope="module")
def tokenizers(tokenizer):
    wordpiece = AutoTokenizer.from_pretrained(MINILM)
    return {"byte-level": tokenizer, "wordpiece": wordpiece, "sentencepiece": sentencepiece(), "lab": make_tokenizer()}


def steps_of(text, splitter="line"):
    return text.token_steps(locate(split(text.text, splitter), text.text)).tolist()


def plain_decode(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def random_ids(name, tokenizer, rng):
    if name == "sentencepiece":  # its own decoder spoils a whole run of bytes for one bad byte, so draw characters
        characters = rng.choices(["é", "\n", "😀", "Z"], k=6)
        chunks = [tokenizer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in c.encode()]) for c in characters]
        chunks += [[rng.choice([1, *range(258, len(tokenizer))])] for _ in range(14)]
        return [token for chunk in rng.sample(chunks, len(chunks)) for token in chunk]
    common = tokenizer.encode("a.\n\n 1", add_special_tokens=False) + tokenizer.all_special_ids
    pools = [common, range(min(300, len(tokenizer))), range(len(tokenizer))]  # the low ids are single bytes
    return tokenizer.encode("1", add_special_tokens=False) + [rng.choice(rng.choice(pools)) for _ in range(25)]


@pytest.mark.parametrize("name", ["byte-level", "wordpiece", "sentencepiece", "lab"])
def test_random_ids_against_decoding_every_prefix(tokenizers, name):
    tokenizer, rng = tokenizers[name], random.Random(0)
    aligner = Aligner(tokenizer)
    for _ in range(150):
        ids = random_ids(name, tokenizer, rng)
        text = aligner.decode(ids)
        assert text.text == plain_decode(tokenizer, ids)
        assert len(text.anchors) == len(ids)
        assert all(a <= b for a, b in pairwise(text.anchors))
        prefixes = [plain_decode(tokenizer, ids[:count]) for count in range(len(ids) + 1)]
        for anchor, (before, after) in zip(text.anchors, pairwise(prefixes), strict=True):
            if before.endswith("\ufffd") or not text.text.startswith(after) or after.endswith("\ufffd"):
                continue  # part of a character
            added = after[len(before) :]
            expected = len(after) - len(added.lstrip()) if added.strip() else max(len(before.rstrip()) - 1, 0)
            assert anchor == expected


def test_white_space_and_the_end_token_join_the_step_before(tokenizer):
    ids = tokenizer.convert_tokens_to_ids(["Ġ", "a", "Ċ", "ĠĠ", "Ġb", "Ċ", "c", "Ċ", "<|im_end|>"])
    assert steps_of(Aligner(tokenizer).decode(ids)) == [0, 0, 0, 0, 1, 1, 2, 2, 2]


def test_a_token_with_a_leading_space_starts_the_next_sentence(tokenizer):
    assert steps_of(Aligner(tokenizer).decode(tokenizer.encode("Go. Then stop.")), "sentence") == [0, 0, 1, 1, 1]


def test_ids_that_encoding_would_not_give_keep_their_own_offsets(tokenizer):
    ids = tokenizer.convert_tokens_to_ids(list("theĊend"))
    assert tokenizer.encode("the\nend") != ids
    assert steps_of(Aligner(tokenizer).decode(ids)) == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("name", ["byte-level", "sentencepiece"])
def test_every_part_of_a_split_character_belongs_to_its_step(tokenizers, name):
    tokenizer = tokenizers[name]
    first, ids = (tokenizer.encode(text, add_special_tokens=False) for text in ("a𒀀\n", "a𒀀\n𒀀"))
    assert len(ids) - len(first) > 1
    assert steps_of(Aligner(tokenizer).decode(ids)) == [0] * len(first) + [1] * (len(ids) - len(first))


def test_ids_that_the_tokenizer_lacks_add_no_text(tokenizer):
    text = Aligner(tokenizer).decode([*tokenizer.encode("a\n"), len(tokenizer) + 5, *tokenizer.encode("b")])
    assert (text.text, steps_of(text)) == ("a\nb", [0, 0, 0, 1])


@pytest.mark.parametrize("ids", [[], [2]])
def test_an_empty_response(tokenizer, ids):
    assert steps_of(Aligner(tokenizer).decode(ids)) == [0] * len(ids)


def test_saved_ids_match_a_stripped_or_recased_text_but_not_another(tokenizers):
    byte_level, wordpiece = tokenizers["byte-level"], tokenizers["wordpiece"]
    ids = byte_level.convert_tokens_to_ids(["Ċ", "Ċ", "a", "Ċ", "b", "Ċ", "<|im_end|>"])
    assert steps_of(Aligner(byte_level).match("a\nb", ids)) == [0, 0, 0, 0, 1, 1, 1]
    ids = [*wordpiece.encode("One\nTwo", add_special_tokens=False), wordpiece.sep_token_id]
    assert steps_of(Aligner(wordpiece).match("One\nTwo", ids)) == [0, 1, 1]
    with pytest.raises(InputError, match="do not spell"):
        Aligner(byte_level).match("One\nTwo", ids)
