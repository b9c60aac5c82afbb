"""The fast paths' checks, and the GPU's layouts with a slow stand-in for its attention kernel."""

import math
import random
from functools import partial
from itertools import pairwise

import pytest
import torch
from helpers import PACKED, SMOL, fast_logprobs, random_batch, tiny_lm
from transformers import AutoModelForCausalLM

from rewardhub.models import flash
from rewardhub.models.attention import Attention, laid_out
from rewardhub.models.fast_paths import ROUNDING, FastPaths, require_close
from rewardhub.models.loading import load_network
from rewardhub.models.packing import pack_paths
from rewardhub.models.probes import long_paths, short_paths
from rewardhub.models.tree import passes
from rewardhub.rollout import builtin, decoder
from rewardhub.rollout.builtin import LocalSampler, SharedSampler
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.train.learner import Learner
from rewardhub.train.processes import start_accelerator
from rewardhub.train.recipe import TrainSettings

CPU = torch.device("cpu")


def scores(call, query, key):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], dim=1)
    return torch.einsum("qhw,khw->hqk", query, key) * (call.scale or query.shape[-1] ** -0.5)


def weighted(chances, value):
    return torch.einsum("hqk,khw->qhw", chances, value.repeat_interleave(len(chances) // value.shape[1], dim=1))


def slow_causal(call, query_bounds, key_bounds, most_queries, most_keys):
    outputs = []
    for (a, b), (c, d) in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        assert b - a <= most_queries and d - c <= most_keys
        behind = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)
        hidden = (behind < 0) | (behind >= (call.window or math.inf))
        chances = scores(call, call.query[a:b], call.key[c:d]).masked_fill(hidden, -math.inf).softmax(2)
        outputs.append(weighted(chances, call.value[c:d]))
    return torch.cat(outputs)


def slow_over_ranges(call, query_bounds, starts, counts, most_keys):
    outputs, log_sums = [], []
    for (a, b), start, count in zip(pairwise(query_bounds.tolist()), starts.tolist(), counts.tolist(), strict=False):
        logits = scores(call, call.query[a:b], call.key[start : start + count])
        outputs.append(weighted(logits.softmax(2), call.value[start : start + count]))
        log_sums.append(logits.logsumexp(2) if count else torch.full(logits.shape[:2], math.inf))  # as the kernel does
    return torch.cat(outputs), torch.cat(log_sums, dim=1)


@pytest.fixture
def kernel(monkeypatch):
    """Makes the CPU take the GPU's paths, and lists the calls of the kernel for packs. A graph replays its step."""
    calls = []
    monkeypatch.setattr(flash, "is_available", lambda *_: True)
    monkeypatch.setattr(flash, "causal", lambda *arguments: calls.append(1) or slow_causal(*arguments))
    monkeypatch.setattr(flash, "over_ranges", slow_over_ranges)
    monkeypatch.setattr(decoder, "recorded", lambda step, _: step() or step)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda _: None)
    return calls


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss"])
@pytest.mark.parametrize("uses_flash", [False, True])
@pytest.mark.parametrize("pass_tokens", [None, 7, 150])
def test_a_tree_in_any_passes_gives_each_path_its_own_logits(kernel, architecture, uses_flash, pass_tokens):
    model, rng, paths = tiny_lm(architecture, initializer_range=0.1), random.Random(0), [()]
    for length in [*rng.choices(range(1, 20), k=12), 210]:
        paths.append((*rng.choice(paths), tuple(rng.choices(range(40), k=length))))
    [pack] = pack_paths(paths := paths[1:], math.inf)
    with laid_out(model):
        parts = [model(**inputs).logits[0] for inputs in passes(pack, CPU, uses_flash, pass_tokens)]
    packed = torch.cat(parts)[[pack.segment_ends[index][-1] for index in range(len(paths))]]
    alone = torch.stack([model(torch.tensor([sum(path, ())])).logits[0, -1] for path in paths])
    torch.testing.assert_close(packed, alone, atol=1e-4, rtol=1e-4)
    assert len(kernel) == (2 * len(parts) if uses_flash and architecture != "gpt_oss" else 0)  # one for each layer


def test_a_long_group_builds_no_mask_over_the_whole_group():
    [pack] = pack_paths([((1,) * 200, (n,) * 1024) for n in range(16)], math.inf)
    layer = torch.nn.Module()
    for inputs in passes(pack, CPU, False, 2048):
        states = torch.zeros(inputs["input_ids"].shape[1], 1, 8)
        inputs["layout"].attend(Attention(layer, states, states, states))
        [(_, blocks)] = inputs["layout"]._blocks.values()
        assert all(block.keys <= 200 + 1024 + 192 for block in blocks)
        assert len(inputs["layout"].kept) <= 200 + 1024


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt_oss"])
def test_the_gpus_way_of_sampling_writes_the_same_rollouts(architecture, request):
    model, prompts = tiny_lm(architecture), [[5, 6, 7, 8, 9], [10], [11, 12]]
    settings = SamplingSettings(problems=1, group_size=4, max_tokens=130, batch_size=9)  # two steps between looks
    plain = dict(LocalSampler(model, range(12)).sample_groups(prompts, settings, 0))
    request.getfixturevalue("kernel")
    fast = dict(LocalSampler(model, range(12), paths := FastPaths()).sample_groups(prompts, settings, 0))
    assert set(paths.fallbacks) == ({"FlashAttention for packs"} if architecture == "gpt_oss" else set())
    for index, group in plain.items():
        assert [each.response for each in fast[index]] == [each.response for each in group]
        assert [each.logprobs for each in fast[index]] == [pytest.approx(each.logprobs, abs=1e-3) for each in group]


def broken(*_):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("module", "name", "fault", "path"),
    [
        (flash, "causal", broken, "FlashAttention"),
        (flash, "causal", lambda *arguments: 1.1 * slow_causal(*arguments), "FlashAttention"),
        (
            flash,
            "over_ranges",
            lambda call, *rest: slow_over_ranges(call, *rest[:2], rest[2] * 0 + 1, 0),
            "FlashAttention in sampling",
        ),
        (decoder, "recorded", broken, "CUDA graphs"),
        (builtin.Decoder, "prefill", broken, "continuous batching"),
    ],
)
def test_a_fast_path_that_fails_or_disagrees_is_named_once_and_not_taken(
    kernel, monkeypatch, caplog, module, name, fault, path
):
    model, settings = tiny_lm("llama"), SamplingSettings(problems=1, group_size=2, max_tokens=5)
    [(_, expected)] = LocalSampler(model, []).sample_groups([[3, 4]], settings, 0)
    monkeypatch.setattr(module, name, fault)
    paths = FastPaths()
    for _ in range(2):
        [(_, group)] = LocalSampler(model, [], paths).sample_groups([[3, 4]], settings, 0)
    assert [each.response for each in group] == [each.response for each in expected]
    assert list(paths.fallbacks) == [path]
    assert caplog.text.count(f"without {path}:") == 1


@pytest.mark.parametrize(
    ("architecture", "options", "reason"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "longest sequence"),
        ("llama", {"sliding_window": 1000}, "through a mask"),  # which this architecture would not tell us of
        ("gemma2", {"attn_logit_softcapping": 5.0}, "caps its attention scores"),
        ("qwen3_5_text", {}, "linear_attention"),
        ("mamba", {}, "mamba"),
    ],
)
def test_what_a_pack_would_compute_wrongly_is_not_packed(architecture, options, reason):
    assert not (paths := FastPaths()).allows_packing(tiny_lm(architecture, **options))
    assert reason in paths.fallbacks["packing"]


def test_a_model_that_ignores_positions_is_found_by_its_numbers():
    model = tiny_lm("llama")
    model.model.register_forward_pre_hook(
        lambda _, args, named: (args, named | {"position_ids": None}), with_kwargs=True
    )
    assert not (paths := FastPaths()).allows_packing(model)
    assert "hidden states differ" in paths.fallbacks["packing"]


@pytest.mark.parametrize("architecture", PACKED)
def test_rounding_in_bfloat16_fails_no_check(architecture):
    model = tiny_lm(architecture, initializer_range=0.05)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
    LocalSampler(model, [], paths := FastPaths())
    assert not paths.fallbacks


@pytest.mark.parametrize("compiler", [broken, lambda function, **_: lambda *a, **k: -function(*a, **k)])
def test_layers_that_compile_wrongly_are_put_back(monkeypatch, compiler):
    monkeypatch.setattr(torch, "compile", compiler)
    (ours := fast_logprobs(tiny_lm("llama"))).compile_layers(paths := FastPaths(), 1.0)
    assert list(paths.fallbacks) == ["compiled layers"]
    assert ours(random_batch(), 1.0).equal(fast_logprobs(tiny_lm("llama"))(random_batch(), 1.0))


def test_compiled_layers_sample_and_learn_as_plain_ones_do(monkeypatch):
    """Through torch's tracer, but without generating kernels, which takes minutes on a CPU."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    responses, measures = [], []
    for compiles in (False, True):
        settings = TrainSettings(steps=1, compile=compiles, gradient_checkpointing=True)
        learner = Learner(start_accelerator(), tiny_lm("llama"), settings, 1.0)
        sampler = SharedSampler(learner, [], learner.fast_paths)
        [(_, group)] = sampler.sample_groups([[3, 4]], SamplingSettings(problems=1, group_size=3, max_tokens=5), 0)
        responses.append([each.response for each in group])
        measures.append(learner.learn(random_batch()))
        assert not learner.fast_paths.fallbacks
    assert responses[1] == responses[0]
    assert measures[1] == pytest.approx(measures[0], rel=1e-4)
    torch.compiler.reset()


def test_on_the_probes_a_real_models_rounding_stays_well_within_the_checks_tolerance():
    states = []
    for dtype in ("float32", "bfloat16"):
        model = load_network(AutoModelForCausalLM, SMOL, dtype)
        paths = [*short_paths(model), long_paths(model)[0]]
        with torch.no_grad():
            states.append(torch.cat([model.base_model(torch.tensor([sum(path, ())]))[0][0] for path in paths]))
    require_close(states[1], states[0], ROUNDING[torch.bfloat16] / 2, "the hidden states")
