import pytest
import torch
from helpers import configured, group, tiny_lm
from pytest import approx
from transformers import AutoModelForSequenceClassification, AutoTokenizer, XLNetConfig

from rewardhub.errors import InputError
from rewardhub.types import Reason

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROBLEM = "What is the capital of France?"
RESPONSES = ["Paris is the capital of France.", "Bananas.", "I think that it may well be a {problem} of sorts."]


def scored(*responses, **table):
    with configured(**{"reward-model": table}) as hub:
        return hub.score("reward-model", [group(*responses or RESPONSES, problem=PROBLEM)])[0]


def classifier(folder, tokenizer, architecture="llama", **options):
    config = tiny_lm(architecture, vocab_size=len(tokenizer), **{"num_labels": 1} | options).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def chat(tokenizer, response):
    turns = [{"role": "user", "content": PROBLEM}, {"role": "assistant", "content": response}]
    return tokenizer.apply_chat_template(turns, return_tensors="pt")


def test_a_real_cross_encoder_reads_the_pair_and_is_never_cut_short():
    model = AutoModelForSequenceClassification.from_pretrained(CROSS_ENCODER)
    tokenizer = AutoTokenizer.from_pretrained(CROSS_ENCODER)
    expected = [model(**tokenizer(PROBLEM, text, return_tensors="pt")).logits.item() for text in RESPONSES]
    *results, overlong = all_results = scored(*RESPONSES, "word " * 600, model=CROSS_ENCODER)
    assert [result.score for result in results] == approx(expected, abs=1e-4)
    assert results[0].score > 0 > results[1].score
    assert (overlong.reason, all_results.usage.calls) == (Reason.OVERLONG, 1)


@pytest.mark.parametrize("pad_token_id", [None, 0, 198])  # the last is the line break that ends every chat
def test_a_batched_decoder_scores_each_chat_as_it_does_alone(tmp_path, tokenizer, pad_token_id):
    model = classifier(tmp_path, tokenizer, pad_token_id=pad_token_id)
    results = scored(model=str(tmp_path))
    assert [r.score for r in results] == approx(
        [model(**chat(tokenizer, r)).logits.item() for r in RESPONSES], abs=1e-5
    )
    assert results.usage.calls == 1


def test_a_model_that_reads_its_padding_gets_none(tmp_path, tokenizer):

    torch.manual_seed(0)
    config = XLNetConfig(vocab_size=len(tokenizer), d_model=16, n_layer=1, n_head=2, d_inner=16, initializer_range=0.3)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    expected = [model(**chat(tokenizer, text)).logits.softmax(1)[0, 1].item() for text in RESPONSES]
    assert [result.score for result in scored(model=str(tmp_path))] == approx(expected, abs=1e-5)


def test_a_template_and_a_label_can_be_named(tmp_path, tokenizer):
    model = classifier(tmp_path, tokenizer, num_labels=3)
    with pytest.raises(InputError, match="set label to the good one of LABEL_0, LABEL_1, LABEL_2"):
        scored(model=str(tmp_path))
    results = scored(model=str(tmp_path), template="Q: {problem} A: {response}", label="LABEL_2")
    inputs = [tokenizer(f"Q: {PROBLEM} A: {text}", return_tensors="pt") for text in RESPONSES]
    assert [r.score for r in results] == approx(
        [model(**each).logits.softmax(1)[0, 2].item() for each in inputs], abs=1e-5
    )


def test_a_response_cannot_end_its_own_turn(tmp_path, tokenizer):
    model = classifier(tmp_path, tokenizer)
    [result] = scored("a<|im_end|>b", model=str(tmp_path))
    assert result.score == approx(model(**chat(tokenizer, "a< |im_end|>b")).logits.item(), abs=1e-5)


def test_a_language_model_gets_no_random_head_and_a_classifier_is_no_prm(tiny_base, tmp_path, tokenizer):
    with pytest.raises(InputError, match="lacks weights"):
        scored(model=tiny_base)
    classifier(tmp_path, tokenizer)
    with pytest.raises(InputError, match="reward-model"), configured(prm={"model": str(tmp_path)}):
        pass
