"""The import path that `RewardSource` and its results were released under."""

from rewardhub.rewards.source import RewardedGroup, Rewards, RewardSource

__all__ = ["RewardSource", "RewardedGroup", "Rewards"]
