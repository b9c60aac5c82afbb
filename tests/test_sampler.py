import math
import random
from collections import Counter

import pytest
import torch
from helpers import ARCHITECTURES, PACKED, tiny_lm
from scipy.stats import chisquare

from rewardhub.errors import InputError, RewardHubError
from rewardhub.models.fast_paths import FastPaths
from rewardhub.rollout import builtin
from rewardhub.rollout.builtin import LocalSampler
from rewardhub.rollout.decoder import Decoder
from rewardhub.rollout.draws import draw
from rewardhub.rollout.scheduler import Request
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


@pytest.mark.parametrize("architecture", ["llama", "bloom"])  # batched continuously, and padded
def test_neither_the_batch_size_nor_the_limit_changes_a_response(architecture):
    model, ends = tiny_lm(architecture), range(4)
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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_token_comes_with_the_models_log_probability_for_it(architecture):
    model, paths = tiny_lm(architecture), FastPaths()
    settings = SamplingSettings(problems=1, group_size=3, max_tokens=12, temperature=0.7, batch_size=4)
    groups = LocalSampler(model, range(3), paths).sample(PROMPTS, settings)
    assert set(paths.fallbacks) == (set() if architecture in PACKED else {"packing"})
    for each in (each for group in groups for each in group):
        logits = model(torch.tensor([each.prompt + each.response]), use_cache=False).logits[
            0, len(each.prompt) - 1 : -1
        ]
        expected = (logits / 0.7).log_softmax(1)[range(len(each.response)), each.response]
        assert each.logprobs == pytest.approx(expected.tolist(), abs=2e-3)
        assert each.truncated == (each.response[-1] > 2)


@pytest.mark.parametrize("seed", range(3))
def test_no_place_is_idle_while_a_rollout_waits_and_each_prompt_is_read_once(seed, monkeypatch):
    rng, sampler, busy, read = random.Random(seed), LocalSampler(tiny_lm("llama"), []), [], []
    prompts = [(n, *rng.choices(range(40), k=rng.randint(0, 5))) for n in range(9)]
    requests = [Request(prompt, 0, rng.randint(1, 20)) for prompt in prompts for _ in range(rng.randint(1, 4))]
    advance, prefill = Decoder.advance, Decoder.prefill
    monkeypatch.setattr(Decoder, "advance", lambda self, p, steps: busy.append(len(p)) or advance(self, p, steps))
    monkeypatch.setattr(Decoder, "prefill", lambda self, new: read.extend(new.values()) or prefill(self, new))
    lengths = {index: len(tokens) for index, tokens, _ in sampler.run(requests, 1.0, batch_size=4)}
    assert lengths == {index: request.limit for index, request in enumerate(requests)}
    assert busy == sorted(busy, reverse=True) and (busy[0], sum(busy)) == (4, sum(lengths.values()))
    assert read == prompts


def test_the_batch_is_sized_from_free_memory(monkeypatch):
    sampler, rooms, start = LocalSampler(tiny_lm("llama"), []), [], Decoder.start
    monkeypatch.setattr(Decoder, "start", lambda self, starts: rooms.append(self.room) or start(self, starts))
    requests = [Request((1, 2, 3), seed, 10) for seed in range(8)]
    token = 2 * 2 * 2 * 8 * 4  # keys and values, layers, key heads, their width, and float32
    shared, each = (3 + 1) * token, 10 * token + 40 * builtin.BYTES_PER_LOGIT
    monkeypatch.setattr(builtin, "_free_bytes", lambda _: shared + 5.5 * each)
    assert len(list(sampler.run(requests, 1.0, None))) == 8
    assert {room.places for room in rooms} == {5}
    monkeypatch.setattr(builtin, "_free_bytes", lambda _: each)
    with pytest.raises(RewardHubError, match="lower max_tokens"):
        next(sampler.run(requests, 1.0, None))


@pytest.mark.parametrize("vocabulary", [4096, 3 * 1031, 1031])  # in chunks of 1,024, of 3 and of 1
def test_a_draw_inverts_the_cumulative_distribution_and_never_takes_an_impossible_token(vocabulary):
    torch.manual_seed(0)
    logits = (4 * torch.randn(300, vocabulary)).masked_fill(torch.rand(300, vocabulary) < 0.5, -math.inf)
    randoms = torch.cat([torch.rand(298, dtype=torch.float64), torch.tensor([0, 1 - 2**-53], dtype=torch.float64)])
    tokens, logprobs = draw(logits, randoms, 1.0)
    sums = logits.double().softmax(1).cumsum(1).gather(1, tokens[:, None])[:, 0]
    assert logprobs.isfinite().all()
    assert ((sums - logprobs.exp() - 1e-6 <= 1 - randoms) & (1 - randoms <= sums + 1e-6)).all()
