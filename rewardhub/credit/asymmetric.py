from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from rewardhub.credit.base import Credit, Episode, Rule, rollout_scores, spread, standardize


class Asymmetric(Rule):
    """`min(0, z(score))`, from RLPIR. Not centred, on purpose: rewarding agreement collapses a policy into repetition.

    Scores 0.9, 0.8, 0.4 give 0, 0, -1.389.
    """

    name: ClassVar[str] = "asymmetric"
    reads_steps: ClassVar[bool] = False

    def assign(self, episodes: Sequence[Episode]) -> Credit:
        return Credit(spread(np.minimum(standardize(rollout_scores(episodes)), 0.0), episodes))
