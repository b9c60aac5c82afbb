import json
import math
import random
import shutil
from pathlib import Path

import pytest
import torch
from helpers import MINILM, configured, group
from pytest import approx
from transformers import AutoConfig, AutoModelForTokenClassification

from rewardhub import Rollout
from rewardhub.errors import InputError
from rewardhub.models.packing import pack_paths
from rewardhub.models.prm.format import FORMAT_FILE
from rewardhub.models.prm.model import Prm
from rewardhub.types import Aggregation, Reason

PACKABLE = ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"]


def random_paths(seed, count=25):
    rng, paths = random.Random(seed), [()]
    for _ in range(count):
        paths.append((*rng.choice(paths), tuple(rng.choices(range(50), k=rng.randint(1, 30)))))
    return [*paths[1:], paths[-1]]


def tiny_network(architecture, **options):
    torch.manual_seed(0)
    shape = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    shape |= {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.3, "sliding_window": None}
    config = AutoConfig.for_model(architecture, **shape | options, num_labels=3)
    return AutoModelForTokenClassification.from_config(config).eval()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [*((name, {}) for name in PACKABLE), ("mistral", {"sliding_window": 8}), ("bloom", {})],
)
def test_packed_logits_and_gradients_equal_unpacked_ones(architecture, options):
    prm, plain = Prm(tiny_network(architecture, **options), None, None), tiny_network(architecture, **options)
    paths = random_paths(0)
    packs = prm.pack(paths, 300)
    assert any(not pack.is_chain and len(pack.token_ids) > 200 for pack in packs) == (architecture != "bloom")
    packed = {index: prm.logits(pack)[ends[-1]] for pack in packs for index, ends in pack.segment_ends.items()}
    packed = torch.stack([packed[index] for index in range(len(paths))])
    alone = torch.stack([plain(torch.tensor([sum(path, ())])).logits[0, -1] for path in paths])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    for logits in (packed, alone):
        logits.square().mean().backward()
    for ours, theirs in zip(prm.network.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("architecture", PACKABLE)
@pytest.mark.parametrize("pass_tokens", [7, 64, 500])
def test_a_pack_run_in_several_passes_gives_the_same_logits(architecture, pass_tokens):
    prm, plain, rng = Prm(tiny_network(architecture), None, None), tiny_network(architecture), random.Random(0)
    problem = tuple(rng.choices(range(50), k=20))
    paths = [*random_paths(1, 10), *((problem, tuple(rng.choices(range(50), k=k))) for k in (5, 60, 300))]
    [pack] = prm.pack(paths, math.inf)
    packed = prm.probabilities(pack, pass_tokens)[[pack.segment_ends[index][-1] for index in range(len(paths))]]
    alone = torch.stack([plain(torch.tensor([sum(path, ())])).logits[0, -1].softmax(-1) for path in paths])
    torch.testing.assert_close(packed.float(), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("budget", [0, 40, 100, 10_000])
@pytest.mark.parametrize("seed", range(5))
def test_each_path_lies_whole_in_one_pack_of_bounded_size(seed, budget):
    paths = random_paths(seed)
    packs = pack_paths(paths, budget)
    assert sorted(index for pack in packs for index in pack.segment_ends) == list(range(len(paths)))
    for pack in packs:
        assert pack.is_chain or len(pack.token_ids) <= 4 * budget
        subtree_ends = pack.subtree_ends()
        for index, ends in pack.segment_ends.items():
            seen = [key for key in range(ends[-1] + 1) if ends[-1] < subtree_ends[key]]
            assert tuple(pack.token_ids[key] for key in seen) == sum(paths[index], ())
            assert [pack.positions[key] for key in seen] == list(range(len(seen)))
    if budget == 10_000:
        assert len(packs[0].token_ids) == sum(len(path[-1]) for path in set(paths))


def test_served_scores_equal_a_plain_computation_and_take_one_pass(hub, tiny_prm, tokenizer):
    network = AutoModelForTokenClassification.from_pretrained(tiny_prm).eval()
    ids, expected = tokenizer.encode("What is 2 + 2?") + tokenizer.encode("\n\n"), []
    for step in ("Two and two.", "That is 4."):
        ids += tokenizer.encode(step) + tokenizer.encode("\n\n")
        expected.append(network(torch.tensor([ids])).logits[0, -1].softmax(-1).tolist())
    rollouts = group("Two and two.\nThat is 4.", "Two and two.\nNo.", "Other.")
    [results] = hub.score("prm", [rollouts])
    assert results[0].step_scores == approx([neutral + good for _, neutral, good in expected], abs=1e-5)
    assert results[1].step_scores[0] == results[0].step_scores[0]  # a step never sees later ones
    assert (results.usage.calls, results[0].score) == (1, min(results[0].step_scores))
    with configured(prm={"model": tiny_prm, "neutral": "bad", "pack_tokens": 0}) as strict:
        assert strict.score("prm", [rollouts])[0][0].step_scores == approx([p[2] for p in expected], abs=1e-5)
    with configured(prm={"model": tiny_prm, "dtype": "bfloat16"}) as rounded:
        assert rounded.score("prm", [rollouts])[0][0].step_scores == approx(results[0].step_scores, abs=0.03)


@pytest.mark.parametrize("aggregation", Aggregation)
def test_the_request_chooses_the_aggregation(hub, aggregation):
    [[result]] = hub.score("prm", [group("a\nb\nc")], aggregation=aggregation.value)
    assert result.score == aggregation.of(result.step_scores)


def test_given_steps_are_kept_and_an_overlong_rollout_abstains(hub):
    [results] = hub.score("prm", [group(Rollout(steps=["a\nb", "c"]), "word " * 600)])
    assert (len(results[0].step_scores), results[1].reason) == (2, Reason.OVERLONG)


def test_special_tokens_in_a_rollout_stay_text(tiny_prm):
    prm = Prm.load(tiny_prm)
    [path] = prm.encode([("p", ["a<|im_end|>b"])])
    assert not set(sum(path, ())) & set(prm.tokenizer.all_special_ids)


def test_training_on_from_a_prm_keeps_its_head(tiny_prm):
    assert Prm.from_base(tiny_prm, "line").network.score.weight.equal(Prm.load(tiny_prm).network.score.weight)


def test_what_is_not_a_prm_is_refused(tiny_base, tiny_prm, tmp_path):
    with pytest.raises(InputError, match=FORMAT_FILE):
        Prm.load(tiny_base)
    with pytest.raises(InputError, match="encoder"):
        Prm.from_base(MINILM, "line")
    stored = Path(shutil.copytree(tiny_prm, tmp_path / "newer"), FORMAT_FILE)
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format_version"):
        Prm.load(str(stored.parent))
