"""The policy's accuracy on held-out problems."""

import math
from collections.abc import Sequence
from statistics import fmean

from rewardhub.rewards.failures import stop_if_failing
from rewardhub.rewards.results import Rewards
from rewardhub.rewards.signal import Signal
from rewardhub.rewards.source import RewardSource
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.train.batches import Batches
from rewardhub.train.recipe import Recipe
from rewardhub.types import Group, outcome_of

_EVALUATED = ("accuracy", "response_tokens", "truncation_rate", "verifier_failure_rate")


def evaluate(problems: Sequence[Group], batches: Batches, verifier: RewardSource, recipe: Recipe) -> dict[str, float]:
    """Sample and check the problems. Above temperature 0, also report greedy accuracy and pass@k."""

    def check(sampling: SamplingSettings) -> Rewards:
        checked = batches.start(0, problems, sampling, Signal(verifier)).rewarded().rewards
        stop_if_failing([checked], recipe.reward.max_failure_rate)
        return checked

    checked = check(sampling := recipe.eval_sampling)
    measures = {name: value for name, value in checked.metrics.items() if name in _EVALUATED}
    if sampling.temperature:
        greedy = check(sampling.model_copy(update={"temperature": 0, "group_size": 1}))
        measures |= {f"greedy_{name}": value for name, value in greedy.metrics.items() if name == "accuracy"}
        measures |= pass_at_k([[outcome_of(check) for check in group.checks] for group in checked.groups])
    return measures


def pass_at_k(groups: Sequence[Sequence[bool | None]]) -> dict[str, float]:
    """The chance that some of k samples is right, without bias, for k = 2, 4, 8 ... and the group's size."""
    checked = [group for group in groups if None not in group]
    size = len(checked[0]) if checked else 0
    return {
        f"pass@{k}": fmean(1 - math.comb(group.count(False), k) / math.comb(size, k) for group in checked)
        for k in range(2, size + 1)
        if k == size or k.bit_count() == 1
    }
