"""The built-in sampler on rollouts of realistic lengths, against the release and transformers' continuous batching."""

import time
from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks import release
from benchmarks.race import Contender
from benchmarks.workload import Workload
from rewardhub.models.fast_paths import FastPaths
from rewardhub.models.loading import load_network
from rewardhub.models.logprobs import Logprobs
from rewardhub.rollout.builtin import LocalSampler
from rewardhub.rollout.decoder import Decoder
from rewardhub.rollout.scheduler import Request

GROUP_SIZE = 12
_TIMED_STEPS = 100


def sampling(workload: Workload) -> None:
    model = load_network(AutoModelForCausalLM, workload.language_model, workload.dtype).to(workload.device)
    paths = FastPaths()
    if workload.compiles:
        logprobs = Logprobs(model.requires_grad_(False))
        logprobs.speed_up(paths)
        logprobs.compile_layers(paths, 1.0)
    sampler = LocalSampler(model, [], paths)
    prompts, lengths = workload.prompts(4 * workload.size), workload.lengths(4 * workload.size * GROUP_SIZE)
    requests = [Request(tuple(prompts[n // GROUP_SIZE]), n, length) for n, length in enumerate(lengths)]

    print(f"\nSampling {len(prompts)} x {GROUP_SIZE} rollouts, {sum(lengths):,} tokens in all, {workload.dtype}.")
    print(f"Fast paths not taken: {paths.fallbacks or 'none'}.\n")
    print("| | at once | seconds | tokens a second | useful places while rollouts wait |\n" + "| --- " * 5 + "|")
    seconds, places, useful = _counted(sampler, requests)
    print(f"| rewardhub | {places} | {seconds:,.1f} | {sum(lengths) / seconds:,.0f} | {useful} |", flush=True)
    if workload.release:
        theirs, busy = _release_seconds(workload, prompts[0], lengths)
        rate = f"{sum(lengths) / theirs:,.0f}; we are {theirs / seconds:.3g} times as fast"
        print(
            f"| {release.NAME}, from {_TIMED_STEPS} timed steps | {GROUP_SIZE} | {theirs:,.0f} | {rate} | {busy:.1%} |"
        )


def _counted(sampler: LocalSampler, requests: Sequence[Request]) -> tuple[float, int, str]:
    """Return the seconds, the places, and the share of their steps that wrote a token while rollouts were waiting."""
    left: dict[int, int] = {}  # the tokens that each place has still to write
    counts = {"started": 0, "places": 0, "steps": 0, "tokens": 0}
    start, advance = Decoder.start, Decoder.advance

    def counting_start(decoder: Decoder, starts: Any) -> None:
        left.update({each.place: each.limit for each in starts})
        counts.update(started=counts["started"] + len(starts), places=decoder.room.places)
        start(decoder, starts)

    def counting_advance(decoder: Decoder, places: Sequence[int], steps: int) -> None:
        advance(decoder, places, steps)
        if counts["started"] < len(requests):
            counts["steps"] += steps * decoder.room.places
            counts["tokens"] += sum(min(left[place], steps) for place in places)
            left.update({place: left[place] - steps for place in places})

    started = time.perf_counter()
    with patch.multiple(Decoder, start=counting_start, advance=counting_advance):
        written = sum(len(tokens) for _, tokens, _ in sampler.run(requests, 1.0, None))
    assert written == sum(request.limit for request in requests)
    useful = f"{counts['tokens'] / counts['steps']:.1%}" if counts["steps"] else "none waited"
    return time.perf_counter() - started, counts["places"], useful


def _release_seconds(workload: Workload, prompt: list[int], lengths: list[int]) -> tuple[float, float]:
    """Return the seconds that the release would take with its cliff.toml, and the share of its places in use.

    It samples a group at a time and waits for the longest, which takes hours. So a few steps at the start of a response
    are timed, where they are cheapest, and multiplied by the number of steps.
    """
    recipe = {
        "policy": {"model": workload.language_model},
        "data": {"train": "given"},
        "sampling": {"problems": 1, "group_size": GROUP_SIZE, "max_tokens": 1, "batch_size": GROUP_SIZE},
        "reward": {"scorer": "math"},
        "train": {"steps": 1, "dtype": workload.dtype},
    }
    assert workload.release
    with release.released(workload.release, recipe) as run:
        # The first two warm up, with every length, since some kernels are planned anew for each.
        _, _, short, long = (run("decode", prompt=prompt, tokens=n) for n in (2, 2 + _TIMED_STEPS) * 2)
    steps = sum(max(lengths[start : start + GROUP_SIZE]) for start in range(0, len(lengths), GROUP_SIZE))
    return steps * (long - short) / _TIMED_STEPS, sum(lengths) / (steps * GROUP_SIZE)


def against_generate_batch(workload: Workload) -> None:
    """Greedy continuations of long prompts, as in the middle of a step. Only their lengths are compared."""
    model = load_network(AutoModelForCausalLM, workload.language_model, workload.dtype).to(workload.device)
    sampler, new_tokens = LocalSampler(model, []), 4 * workload.size
    prompts = [7 * prompt for prompt in workload.prompts(max(workload.size // 2, 1)) for _ in range(GROUP_SIZE)]
    requests = [Request(tuple(prompt), 0, new_tokens) for prompt in prompts]
    generation = GenerationConfig(max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1)
    room = (
        {"max_memory_percent": 0.4}
        if workload.device == "cuda"
        else {"num_blocks": 2 * len(prompts), "max_batch_tokens": 256}
    )

    def ours() -> list[int]:
        return [len(tokens) for _, tokens, _ in sampler.run(requests, 0, None)]

    @torch.no_grad()
    def theirs() -> list[int]:
        outputs = model.generate_batch(prompts, generation, ContinuousBatchingConfig(**room), progress_bar=False)
        return [len(output.generated_tokens) for output in outputs.values()]

    work = len(prompts) * new_tokens
    title = f"{len(prompts)} rollouts of {new_tokens} tokens after {len(prompts[0])}, {workload.dtype}"
    workload.race.run(
        title, "tokens a second", [Contender("rewardhub", ours, work), Contender("generate_batch", theirs, work)], 0
    )
