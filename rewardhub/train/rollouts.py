"""Samples and rewards this process's share of some problems. Groups stay whole on a process."""

import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from accelerate import Accelerator
from accelerate.utils import gather_object

from rewardhub.errors import RewardHubError
from rewardhub.models.lora import casting_frozen_weights_once
from rewardhub.rewards.settings import DISTILL
from rewardhub.rewards.source import RewardedGroup, Rewards, RewardSource, excess_of_failures
from rewardhub.rollout.policy import Policy
from rewardhub.rollout.sampler import Sample, SampledGroups
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.rpc.client import ServerError
from rewardhub.train.recipe import Recipe
from rewardhub.train.signal import Signal, reward
from rewardhub.train.vllm_sync import SyncedVllm
from rewardhub.types import Group, outcome_of

_GROUPS_IN_FLIGHT = 32
_EVALUATED = ("accuracy", "response_tokens", "truncation_rate", "verifier_failure_rate")


@dataclass(frozen=True)
class Rollouts:
    accelerator: Accelerator
    policy: Policy
    recipe: Recipe
    vllm: SyncedVllm | None

    def for_step(self, step: int, problems: list[Group], signal: Signal) -> tuple[list[Sample], Rewards, Rewards]:
        """This process's samples, their rewards, and every process's rewards."""
        problems, sampling = self._my_share(problems), self.recipe.sampling
        sampled = self._sample(step, problems, sampling)
        if self.recipe.reward.rule == DISTILL:
            sampled = enumerate([self.policy.worked_solution(problem, sampling.max_tokens)] for problem in problems)
        with _failing_together():
            groups, mine = reward_as_sampled(signal.source, problems, sampled)
        mine = signal.taught(mine, groups)
        return [sample for group in groups for sample in group], mine, _gathered(mine)

    def evaluate(self, problems: list[Group], verifier: RewardSource) -> dict[str, float]:
        sampling = self.recipe.eval_sampling
        checked = self._check(problems, verifier, sampling)
        measures = {name: value for name, value in checked.metrics.items() if name in _EVALUATED}
        if sampling.temperature:
            greedy = self._check(problems, verifier, sampling.model_copy(update={"temperature": 0, "group_size": 1}))
            measures |= {f"greedy_{name}": value for name, value in greedy.metrics.items() if name == "accuracy"}
            measures |= pass_at_k([[outcome_of(check) for check in group.checks] for group in checked.groups])
        return measures

    def _check(self, problems: list[Group], verifier: RewardSource, sampling: SamplingSettings) -> Rewards:
        problems = self._my_share(problems)
        checked = _gathered(reward_as_sampled(verifier, problems, self._sample(0, problems, sampling))[1])
        stop_if_failing([checked], self.recipe.reward.max_failure_rate)
        return checked

    def _my_share(self, problems: list[Group]) -> list[Group]:
        return problems[self.accelerator.process_index :: self.accelerator.num_processes]

    def _sample(self, step: int, problems: list[Group], sampling: SamplingSettings) -> SampledGroups:
        # Seeded anew each time, so that neither an evaluation nor a restart shifts the samples after it.
        entropy = [self.recipe.seed, step, self.accelerator.process_index]
        seed = int(np.random.SeedSequence(entropy).generate_state(1)[0])
        prompts = [self.policy.prompt_ids(problem.problem) for problem in problems]
        with self.recipe.train.autocast(self.accelerator.device), casting_frozen_weights_once(self.policy.model):
            yield from (self.vllm or self.policy.sampler).sample_groups(prompts, sampling, seed)


def reward_as_sampled(
    source: RewardSource, problems: Sequence[Group], sampled: SampledGroups
) -> tuple[list[list[Sample]], Rewards]:
    """Each group is scored while the others are still being sampled. The seconds are those in which any was."""
    busy: list[tuple[float, float]] = []

    def score(index: int, group: list[Sample]) -> tuple[list[Sample], RewardedGroup]:
        started, rewards = time.monotonic(), reward(source, [problems[index]], [group])
        busy.append((started, time.monotonic()))
        return group, rewards.groups[0]

    scoring = ThreadPoolExecutor(_GROUPS_IN_FLIGHT)
    try:
        calls = {index: scoring.submit(score, index, group) for index, group in sampled}
        scored = [calls[index].result() for index in range(len(problems))]
    finally:
        scoring.shutdown(wait=False, cancel_futures=True)  # after an error, closing the client ends the other calls
    seconds = latest = 0.0
    for start, end in sorted(busy):
        seconds, latest = seconds + max(end - max(start, latest), 0), max(latest, end)
    return [group for group, _ in scored], Rewards([rewarded for _, rewarded in scored], seconds)


def pass_at_k(groups: Sequence[Sequence[bool | None]]) -> dict[str, float]:
    """The chance that some of k samples is right, without bias, for k = 2, 4, 8 ... and the group's size."""
    checked = [group for group in groups if None not in group]
    size = len(checked[0]) if checked else 0
    return {
        f"pass@{k}": fmean(1 - math.comb(group.count(False), k) / math.comb(size, k) for group in checked)
        for k in range(2, size + 1)
        if k == size or k.bit_count() == 1
    }


def stop_if_failing(recent: Sequence[Rewards], max_rate: float) -> None:
    """A dead scorer gives only fallbacks, and the run would pass for an arm that it is not."""
    if excess := excess_of_failures(recent, max_rate):
        raise RewardHubError(f"{excess[0]}, above reward.max_failure_rate: {excess[1]}")


@contextmanager
def _failing_together() -> Iterator[None]:
    """If the server fails one process, all raise its error, and so can still save the run together."""
    mine = None
    try:
        yield
    except ServerError as error:
        mine = error
    for failure in filter(None, gather_object([mine])):
        raise failure


def _gathered(mine: Rewards) -> Rewards:
    parts: list[Rewards] = gather_object([mine])
    return Rewards([group for part in parts for group in part.groups], max(part.seconds for part in parts))
