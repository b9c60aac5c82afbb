"""Stopping a run whose scorer keeps failing. It would get only fallbacks, and pass for an arm that it is not."""

from collections import Counter
from collections.abc import Sequence

from rewardhub.errors import InputError, RewardHubError
from rewardhub.rewards.results import RewardedGroup, Rewards
from rewardhub.types import (
    Abstention,
    Reason,
    failures,
)

_FEWEST_GROUPS_WATCHED, _GROUPS_WATCHED = 8, 32


def excess_of_failures(recent: Sequence[Rewards], max_rate: float) -> tuple[str, str] | None:
    """What happens more often than `max_rate`, and an example."""
    rewards = Rewards([group for step in recent for group in step.groups], 0.0)
    metrics = rewards.metrics
    for role in ("scorer", "verifier"):
        if (rate := metrics.get(f"{role}_failure_rate", 0.0)) > max_rate:
            results = (r for g in rewards.groups for r in (g.results if role == "scorer" else g.checks))
            [(failure, _)] = Counter(failures(results)).most_common(1)
            return f"the {role} failed on {rate:.0%} of recent rollouts", failure.detail
    pairs = (pair for group in rewards.groups for pair in zip(group.results, group.group.rollouts, strict=True))
    whole = [result for result, rollout in pairs if not rollout.truncated]
    overlong = [result for result in whole if isinstance(result, Abstention) and result.reason == Reason.OVERLONG]
    if len(overlong) > max_rate * len(whole):
        return f"{len(overlong) / len(whole):.0%} of recent rollouts are too long for the scorer", overlong[0].detail
    return None


class FailureWatch:
    """Stops another trainer whose scorer keeps failing. It counts groups, since a batch there may be only one."""

    def __init__(self, max_rate: float) -> None:
        if not 0 <= max_rate <= 1:
            raise InputError("max_failure_rate must be from 0 to 1")
        self._max_rate = max_rate
        self._recent: list[RewardedGroup] = []

    def check(self, rewards: Rewards) -> None:
        self._recent = [*self._recent, *rewards.groups][-max(_GROUPS_WATCHED, len(rewards.groups)) :]
        excess = excess_of_failures([Rewards(self._recent, 0.0)], self._max_rate)
        if excess and len(self._recent) >= _FEWEST_GROUPS_WATCHED:
            raise RewardHubError(f"{excess[0]}, above max_failure_rate: {excess[1]}")


def stop_if_failing(recent: Sequence[Rewards], max_rate: float) -> None:
    """Raise if the scorer or the verifier failed on more than `max_rate` of these rollouts."""
    if excess := excess_of_failures(recent, max_rate):
        raise RewardHubError(f"{excess[0]}, above reward.max_failure_rate: {excess[1]}")
