"""Each step's true value: the share of the policy's continuations from it that reach the right answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from rewardhub.credit.base import Floats
from rewardhub.rewards.continuations import Continuations
from rewardhub.rewards.results import RewardedGroup
from rewardhub.rewards.source import RewardSource
from rewardhub.rollout.policy import Policy
from rewardhub.rollout.settings import SamplingSettings
from rewardhub.text.align import Aligner
from rewardhub.text.steps import locate, split
from rewardhub.types import outcome_of


@dataclass(frozen=True)
class StepValues:
    """A rollout's steps, and the outcomes of continuations from each of their bounds."""

    bounds: list[int]  # token offsets, from 0 to the length
    outcomes: Floats  # [bound, continuation]; the last row is the rollout's own, and NaN is a failed check

    def changes(self, continuations: slice = slice(None)) -> Floats:
        """What each step did to the chance of a right answer: its true advantage."""
        return np.diff(self.outcomes[:, continuations].mean(1))

    def gains(self) -> Floats:
        """The value after each step, less the problem's."""
        return np.cumsum(self.changes())

    def step_means(self, advantages: Floats) -> Floats:
        """Tokens past a prefix rollout's end learn nothing, so they count as 0."""
        padded = np.pad(advantages, (0, self.bounds[-1] - len(advantages)))
        return np.array([padded[start:end].mean() for start, end in pairwise(self.bounds)])


def step_bounds(aligner: Aligner, ids: Sequence[int], splitter: str, max_steps: int) -> list[int]:
    """Neighbouring steps are joined where there are more than `max_steps`."""
    decoded = aligner.decode(ids)
    steps = decoded.token_steps(locate(split(decoded.text, splitter), decoded.text))
    starts = [0, *(np.flatnonzero(np.diff(steps)) + 1).tolist()]
    return [*starts[:: math.ceil(len(starts) / max_steps)], len(ids)]


def estimate_values(
    policy: Policy,
    verifier: RewardSource,
    groups: Sequence[RewardedGroup],
    bounds: Sequence[Sequence[list[int]]],
    sampling: SamplingSettings,
) -> list[list[StepValues]]:
    """`groups` are the verifier's, and `sampling.group_size` is the number of continuations."""
    prefixes = [
        [[(number, tuple(ids[:bound])) for bound in own[:-1]] for ids, own in zip(group.token_ids, theirs, strict=True)]
        for number, (group, theirs) in enumerate(zip(groups, bounds, strict=True))
    ]
    continuing = Continuations(policy, policy.sampler, verifier, sampling)
    outcomes = continuing.outcomes([group.group for group in groups], {p for g in prefixes for r in g for p in r})
    return [
        [
            StepValues(own, np.array([*map(outcomes.get, starts), [outcome_of(check)] * sampling.group_size], float))
            for own, starts, check in zip(theirs, group_prefixes, group.checks, strict=True)
        ]
        for group, theirs, group_prefixes in zip(groups, bounds, prefixes, strict=True)
    ]
