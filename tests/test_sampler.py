import math
from collections import Counter

import pytest
import torch
from helpers import ARCHITECTURES, tiny_lm
from scipy.stats import chisquare

from rewardhub.errors import InputError, RewardHubError
from rewardhub.rollout.sampler import LocalSampler
from rewardhub.rollout.settings import SamplingSettings

PROMPTS = [[5, 6, 7, 8, 9], [10], [11, 12]]


def sample(model, end_ids=(), prompts=PROMPTS, seed=0, **changes):
    settings = SamplingSettings(problems=1, group_size=4, max_tokens=12).model_copy(update=changes)
    groups = dict(LocalSampler(model, end_ids).sample_groups(prompts, settings, seed))
    return [[each.response for each in groups[index]] for index in range(len(prompts))]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_greedy_responses_are_those_of_the_model_run_on_each_text_whole(architecture):
    model, expected = tiny_lm(architecture), []
    for prompt in PROMPTS:
        ids = list(prompt)
        for _ in range(12):
            ids.append(int(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        expected.append(ids[len(prompt) :])
    end = expected[0][3]  # so that rows leave the batch in mid-run
    expected = [ids[: ids.index(end) + 1] if end in ids else ids for ids in expected]
    assert sample(model, [end], temperature=0, group_size=2) == [[ids, ids] for ids in expected]


def test_neither_the_batch_size_nor_the_limit_changes_a_response():
    model, ends = tiny_lm("llama"), range(4)
    whole = sample(model, ends)
    assert len({len(ids) for group in whole for ids in group}) > 2
    assert sample(model, ends, batch_size=3) == whole != sample(model, ends, seed=1)
    assert sample(model, ends, max_tokens=4) == [[ids[:4] for ids in group] for group in whole]


@pytest.mark.parametrize("temperature", [1.0, 2.5])
def test_tokens_follow_the_models_distribution_and_are_drawn_anew_at_each_place(temperature):
    model, count = tiny_lm("llama", vocab_size=8, initializer_range=0.1), 4000
    [group] = sample(model, prompts=[[1]], group_size=count, batch_size=count, max_tokens=2, temperature=temperature)
    pairs = [(a, b) for a in range(8) for b in range(8)]
    logits = model(torch.tensor([[1, a] for a in range(8)])).logits.detach().double()
    chances, seen = (logits / temperature).softmax(-1), Counter(map(tuple, group))
    expected = [count * float(chances[a, 0, a] * chances[a, 1, b]) for a, b in pairs]
    assert chisquare([seen[pair] for pair in pairs], expected).pvalue > 0.001


def test_a_group_is_handed_on_before_the_others_end():
    model, passes = tiny_lm("llama"), []
    end = sample(model, temperature=0)[1][0][0]
    sampler = LocalSampler(model, [end])
    model.register_forward_hook(lambda *_: passes.append(1))
    settings = SamplingSettings(problems=1, group_size=2, max_tokens=12).model_copy(update={"temperature": 0})
    index, _ = next(sampler.sample_groups(PROMPTS, settings, 0))
    assert (index, len(passes)) == (1, 1)


def test_a_model_that_reads_its_padding_or_gives_no_numbers_is_refused():
    with pytest.raises(InputError, match="reads its padding"):
        LocalSampler(tiny_lm("rwkv"), [])
    model = tiny_lm("llama")
    sampler = LocalSampler(model, [])
    model.lm_head.weight.data[7] = math.nan
    with pytest.raises(RewardHubError, match="not finite"):
        next(sampler.sample_groups(PROMPTS, SamplingSettings(problems=1, group_size=2, max_tokens=1), 0))
