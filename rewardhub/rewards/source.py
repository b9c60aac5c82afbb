"""`RewardSource`: sampled ids in, per-token advantages out. The one door for every trainer."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardhub.credit import make_rule
from rewardhub.errors import InputError
from rewardhub.rewards.results import SKIPPED, RewardedGroup, Rewards
from rewardhub.rewards.views import episode_of, rollout_of
from rewardhub.rollout.trajectory import Trajectory
from rewardhub.rpc.client import Client
from rewardhub.text.align import Aligner, Tokenized
from rewardhub.text.steps import check_splitter
from rewardhub.types import (
    Group,
    GroupResults,
    Kind,
    Result,
    outcome_of,
)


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

    def of_trajectories(self, problems: Sequence[Group], groups: Sequence[Sequence[Trajectory]]) -> Rewards:
        """Reward the group of trajectories that was sampled for each problem."""
        token_ids = [[trajectory.response for trajectory in group] for group in groups]
        return self(problems, token_ids, [[trajectory.truncated for trajectory in group] for group in groups])

    def _group(self, problem: Group, texts: Sequence[Tokenized], truncated: Sequence[bool]) -> Group:
        rollouts = [rollout_of(text, cut) for text, cut in zip(texts, truncated, strict=True)]
        return replace(problem, rollouts=rollouts).with_steps(self._splitter)

    def _score(self, groups: Sequence[Group], outcomes: Sequence[Sequence[bool | None]]) -> list[GroupResults]:
        results = [GroupResults([SKIPPED] * len(group.rollouts)) for group in groups]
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
            episode_of(rollout, text, result, outcome)
            for rollout, text, result, outcome in zip(group.rollouts, texts, results, outcomes, strict=True)
        ]
        credit = self.rule.assign(episodes)
        token_ids = [text.token_ids for text in texts]
        return RewardedGroup(group, token_ids, credit.advantages, results, checks, credit.counts)


def _outcomes(group: Group, checks: Sequence[Result]) -> list[bool | None]:
    verified = [outcome_of(check) for check in checks] or [None] * len(group.rollouts)
    return [False if rollout.truncated else outcome for rollout, outcome in zip(group.rollouts, verified, strict=True)]
