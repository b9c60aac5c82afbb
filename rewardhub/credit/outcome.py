from collections.abc import Sequence
from typing import ClassVar

from rewardhub.credit.base import Credit, Episode, Rule, rollout_scores, spread, standardize


class Outcome(Rule):
    """`z(score)` on every token. With a verifier, this is GRPO.

    Scores 1, 0, 0, 0 give 1.732, -0.577, -0.577, -0.577.
    """

    name: ClassVar[str] = "outcome"
    reads_steps: ClassVar[bool] = False

    def assign(self, episodes: Sequence[Episode]) -> Credit:
        return Credit(spread(standardize(rollout_scores(episodes)), episodes))
