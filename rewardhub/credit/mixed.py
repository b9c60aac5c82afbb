from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from rewardhub.credit.base import Credit, Episode, Rule, rollout_scores, spread, standardize


class Mixed(Rule):
    """`z(alpha * score + beta * outcome)`. A rollout that lacks either stays out.

    Scores 0.2, 0.9, 0.1 with outcomes 1, 0, 0 give 1.005, 0.359, -1.364.
    """

    name: ClassVar[str] = "mixed"
    reads_steps: ClassVar[bool] = False

    alpha: float = 1.0
    beta: float = 1.0

    def uses_outcomes(self) -> bool:
        return self.beta != 0

    def assign(self, episodes: Sequence[Episode]) -> Credit:
        outcomes = [episode.outcome if self.uses_outcomes() else False for episode in episodes]
        rewards = [
            None if score is None or outcome is None else self.alpha * score + self.beta * outcome
            for score, outcome in zip(rollout_scores(episodes), outcomes, strict=True)
        ]
        return Credit(spread(standardize(rewards), episodes), +Counter(no_outcome=outcomes.count(None)))
