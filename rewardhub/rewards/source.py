"""`RewardSource`: sampled ids in, per-token advantages out. The one door for every trainer."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from rewardhub.credit import make_rule
from rewardhub.credit.base import Episode, Floats
from rewardhub.errors import InputError, RewardHubError
from rewardhub.rpc.client import Client
from rewardhub.text.align import Aligner, Tokenized
from rewardhub.text.steps import check_splitter
from rewardhub.types import (
    Abstention,
    Group,
    GroupResults,
    Kind,
    Reason,
    Result,
    Rollout,
    failures,
    outcome_of,
    spans_of,
    work_of,
)

_SKIPPED = Abstention(Reason.SKIPPED)
_FEWEST_GROUPS_WATCHED, _GROUPS_WATCHED = 8, 32


@dataclass(frozen=True)
class RewardedGroup:
    group: Group  # with the decoded rollouts
    token_ids: list[list[int]]
    advantages: list[Floats]  # for each rollout, one a token
    results: GroupResults  # the scorer's
    checks: Sequence[Result]  # the verifier's, if there is one
    counts: Counter[str]  # what the rule met

    @property
    def is_flat(self) -> bool:
        return not any(advantages.any() for advantages in self.advantages)


@dataclass(frozen=True)
class Rewards:
    groups: list[RewardedGroup]
    seconds: float

    @property
    def metrics(self) -> dict[str, float]:
        """A rate with nothing to measure is left out, not reported as 0."""
        groups = self.groups
        counts = sum((group.counts for group in groups), Counter[str]())
        rollouts = [rollout for group in groups for rollout in group.group.rollouts]
        asked = [result for group in groups for result in group.results if result != _SKIPPED]
        # Empty and cut-off rollouts, which a judge never reads, would dilute its rates.
        readable = [r for r in asked if not (isinstance(r, Abstention) and r.reason.is_rollouts_fault)]
        rejected = sum(isinstance(r, Abstention) and r.reason == Reason.REFERENCE_REJECTED for r in readable)
        scores = [result.score for result in asked if result.score is not None]
        checks = [result for group in groups for result in group.checks]
        outcomes = [outcome for outcome in map(outcome_of, checks) if outcome is not None]
        fallbacks = {name: count for name, count in counts.items() if name.startswith("fallback/")}
        ratios = {
            "accuracy": (sum(outcomes), len(outcomes)),
            "mean_score": (sum(scores), len(scores)),
            "response_tokens": (sum(len(ids) for group in groups for ids in group.token_ids), len(rollouts)),
            "truncation_rate": (sum(rollout.truncated for rollout in rollouts), len(rollouts)),
            "zero_advantage_rate": (sum(group.is_flat for group in groups), len(groups)),
            "scorer_call_rate": (len(readable) - rejected, len(rollouts)),
            "scorer_failure_rate": (len(failures(asked)), len(readable)),
            "verifier_failure_rate": (len(failures(checks)), len(checks)),
            "fallback_rate": (sum(fallbacks.values()), counts["settled"]),
            "no_outcome_rate": (counts["no_outcome"], len(rollouts) if counts else 0),
            "agreement": (counts["agreed"], counts["agreed"] + counts["disagreed"]),
            "valid_prefix_share": (counts["prefix_tokens"], counts["wrong_tokens"]),
        }
        metrics: dict[str, float] = {name: part / whole for name, (part, whole) in ratios.items() if whole}
        metrics |= fallbacks
        metrics |= Counter(f"abstained/{result.reason}" for result in asked if isinstance(result, Abstention))
        for name in sorted({name for group in groups for name in group.results.metrics}):
            metrics[name] = fmean(group.results.metrics[name] for group in groups if name in group.results.metrics)
        cost = {f"scorer_{name}": count for name, count in work_of(group.results for group in groups).items()}
        return metrics | cost | {"reward_seconds": self.seconds}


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


class RewardSource:
    """One scorer with one credit rule. A pairing that cannot work is refused here, before any sampling."""

    def __init__(
        self,
        client: Client,
        tokenizer: Any,
        scorer: str,
        rule: str = "outcome",
        *,
        options: Mapping[str, Any] | None = None,
        verifier: str | None = None,
        splitter: str | None = None,
        aggregation: str | None = None,
        reproducible: bool = False,
    ) -> None:
        """`options` are the rule's. `verifier` names the scorer that says which rollouts are right.

        `splitter` and `aggregation` default to the scorer's own. `reproducible` is as in `Client.score`.
        """
        self.rule = make_rule(rule, options)
        self.scorer = client.info(scorer)
        self.rule.check(scorer, self.scorer.kind)
        self._verifier = scorer if verifier is None and self.scorer.is_verifier else verifier
        if self._verifier and not client.info(self._verifier).is_verifier:
            raise InputError(f"{self._verifier} is not a verifier")
        if not self._verifier and self.rule.needs_outcomes(self.scorer.kind):
            raise InputError(
                f"the rule {rule} needs a verifier's outcomes with {scorer}: name a verifier, such as math"
            )
        if aggregation and self.scorer.kind != Kind.STEP_SCORES:
            raise InputError(f"{scorer} gives no step scores to aggregate")
        self._splitter = self.scorer.splitter and check_splitter(splitter or self.scorer.splitter)
        self._client, self._aligner, self._aggregation = client, Aligner(tokenizer), aggregation
        self.tokenizer, self._reproducible = tokenizer, reproducible

    def check_group_size(self, size: int, setting: str) -> None:
        """`setting` is the trainer's name for the size."""
        if size < 2:
            raise InputError(f"a rollout is measured against its group: raise {setting}")
        if size < 3 and self.scorer.needs_group:
            raise InputError(f"under {self.scorer.name} two rollouts always tie: raise {setting}")

    def __call__(
        self,
        problems: Sequence[Group],
        token_ids: Sequence[Sequence[Sequence[int]]],
        truncated: Sequence[Sequence[bool]],
    ) -> Rewards:
        """`token_ids[g][r]` is response `r` to problem `g`: no prompt, no padding, and its end token if it has one."""
        started = time.monotonic()
        decoded = [[self._aligner.decode(ids) for ids in group] for group in token_ids]
        groups = [self._group(*parts) for parts in zip(problems, decoded, truncated, strict=True)]

        checks: Sequence[Sequence[Result]] = [()] * len(groups)
        if self._verifier:
            checks = verified = self._client.score(self._verifier, groups)
        outcomes = [_outcomes(*parts) for parts in zip(groups, checks, strict=True)]
        results = verified if self._verifier == self.scorer.name else self._score(groups, outcomes)
        rewarded = [self._credit(*parts) for parts in zip(groups, decoded, results, checks, outcomes, strict=True)]
        return Rewards(rewarded, time.monotonic() - started)

    def _group(self, problem: Group, texts: Sequence[Tokenized], truncated: Sequence[bool]) -> Group:
        rollouts = [Rollout(text.text, truncated=bool(cut)) for text, cut in zip(texts, truncated, strict=True)]
        return replace(problem, rollouts=rollouts).with_steps(self._splitter)

    def _score(self, groups: Sequence[Group], outcomes: Sequence[Sequence[bool | None]]) -> list[GroupResults]:
        results = [GroupResults([_SKIPPED] * len(group.rollouts)) for group in groups]
        asked = [index for index, known in enumerate(outcomes) if not self.rule.skips(known)]
        sent = [groups[index] for index in asked]
        scored = self._client.score(
            self.scorer.name, sent, aggregation=self._aggregation, reproducible=self._reproducible
        )
        for index, group_results in zip(asked, scored, strict=True):
            results[index] = group_results
        return results

    def _credit(
        self,
        group: Group,
        texts: Sequence[Tokenized],
        results: GroupResults,
        checks: Sequence[Result],
        outcomes: list[bool | None],
    ) -> RewardedGroup:
        episodes = [
            Episode(result, text.token_steps(spans_of(result)), outcome, rollout.truncated)
            for rollout, text, result, outcome in zip(group.rollouts, texts, results, outcomes, strict=True)
        ]
        credit = self.rule.assign(episodes)
        token_ids = [text.token_ids for text in texts]
        return RewardedGroup(group, token_ids, credit.advantages, results, checks, credit.counts)


def _outcomes(group: Group, checks: Sequence[Result]) -> list[bool | None]:
    verified = [outcome_of(check) for check in checks] or [None] * len(group.rollouts)
    return [False if rollout.truncated else outcome for rollout, outcome in zip(group.rollouts, verified, strict=True)]
