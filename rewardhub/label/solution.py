"""What is labelled."""

from dataclasses import dataclass

from rewardhub.data.step_labels import Label
from rewardhub.types import Rollout


@dataclass(frozen=True)
class Solution:
    group: int  # its problem's index in the batch
    rollout: Rollout  # with its steps
    correct: bool | None
    token_ids: list[int] | None = None
    labels: tuple[Label, ...] = ()
    flawed: bool = False  # its file marks a wrong step, whatever its answer

    @property
    def first_mistake(self) -> int | None:
        return next((index for index, label in enumerate(self.labels) if label == 0), None)
