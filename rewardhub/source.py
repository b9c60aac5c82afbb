"""The import path that `RewardSource` and its results were released under."""

from rewardhub.rewards.results import RewardedGroup, Rewards
from rewardhub.rewards.source import RewardSource

__all__ = ["RewardSource", "RewardedGroup", "Rewards"]
