"""A GRPO run's settings. Everything that defines the reward source is in one section."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardhub.credit import make_rule
from rewardhub.data.records import FieldName
from rewardhub.plumbing.config import Incidental, RunSettings, Settings
from rewardhub.rewards.settings import DISTILL, RewardSettings
from rewardhub.rollout.settings import PolicySettings, SamplingSettings
from rewardhub.train.optimize import OptimizerSettings

Average = Literal["token", "sequence"]


class DataSettings(Settings):
    train: str
    eval: str | None = None  # without it, `eval.problems` training problems are held out
    columns: dict[FieldName, str] = Field(default_factory=dict)  # of `train`, for fields under other names
    eval_columns: dict[FieldName, str] = Field(default_factory=dict)


class TrainSettings(OptimizerSettings):
    steps: int = Field(ge=1)
    learning_rate: float = Field(1e-6, gt=0)
    average: Average = "token"
    clip: float = Field(0.2, gt=0)
    kl: float = Field(0.0, ge=0)  # the weight of the KL term to the starting policy
    importance_cap: float = Field(2.0, ge=1)  # on the weight that corrects for vLLM's probabilities
    epochs: int = Field(1, ge=1)  # passes over each step's rollouts
    minibatches: int = Field(1, ge=1)  # updates in each pass
    micro_batch_size: Incidental[int] = Field(4, ge=1)  # sequences in one forward pass; does not change the gradient
    save_final: Incidental[bool] = True
    trackers: Incidental[list[Literal["tensorboard", "wandb"]]] = Field(default_factory=list)
    logged_groups: Incidental[int] = Field(1, ge=0)  # written to rollouts.jsonl each step


class EvalSettings(Settings):
    problems: int = Field(128, ge=0)  # 0 turns evaluation off
    every: int = Field(0, ge=0)  # 0 evaluates only before and after
    samples: int = Field(1, ge=1)
    temperature: float = Field(0.0, ge=0)  # 0 is greedy
    max_tokens: int | None = Field(None, ge=1)  # by default as in sampling
    batch_size: Incidental[int | None] = Field(None, ge=1)  # by default what fits in the memory that sampling takes
    verifier: str | None = None  # by default the reward's


class Recipe(RunSettings):
    seed: int = Field(0, ge=0)
    policy: PolicySettings
    data: DataSettings
    sampling: SamplingSettings
    reward: RewardSettings
    train: TrainSettings
    eval: EvalSettings = EvalSettings()

    def resolved(self, recorded: Mapping[str, Any]) -> Self:
        train = self.train.resolved(recorded.get("train", {}))
        reward = self.reward.with_precisions(self.scorer_names, _recorded_scorers(recorded))
        return self.model_copy(update={"train": train, "reward": reward})

    def decisive_values(self, replica: bool) -> dict[str, Any]:
        """Count just the scorers that the run calls, whether or not they have a table."""
        called = {name: self.reward.scorers.get(name, {}) for name in self.scorer_names}
        return {"reward": self.reward.model_copy(update={"scorers": called})}

    @property
    def eval_verifier(self) -> str:
        return self.eval.verifier or self.reward.verifier

    @property
    def scorer_names(self) -> list[str]:
        """Those that the run calls."""
        names = [self.reward.scorer_name, self.reward.verifier, self.eval_verifier if self.eval.problems else "none"]
        return [name for name in dict.fromkeys(names) if name != "none"]

    @property
    def eval_sampling(self) -> SamplingSettings:
        """A longer limit gets a smaller batch, so that evaluation needs no more memory than sampling."""
        max_tokens = self.eval.max_tokens or self.sampling.max_tokens
        batch_size = self.eval.batch_size or max(
            1, self.sampling.batch_size * self.sampling.max_tokens // max(max_tokens, self.sampling.max_tokens)
        )
        changes = {"group_size": self.eval.samples, "temperature": self.eval.temperature}
        return self.sampling.model_copy(update=changes | {"max_tokens": max_tokens, "batch_size": batch_size})

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.sampling.problems % self.train.minibatches:
            raise ValueError("sampling.problems must be a multiple of train.minibatches, so that groups stay whole")
        reward = self.reward
        if reward.rule == DISTILL and self.train.epochs * self.train.minibatches > 1:
            raise ValueError(
                f"the rule {DISTILL} is supervised only at one update a step: set epochs and minibatches to 1"
            )
        if self.sampling.prefix and (reward.distils or make_rule(reward.rule, reward.options).uses_outcomes()):
            raise ValueError(f"the rule {reward.rule} reads outcomes, which prefix rollouts do not have")
        if self.sampling.prefix and self.eval.problems and not self.eval.max_tokens:
            raise ValueError("with prefix rollouts, set eval.max_tokens to a full response's length")
        if self.eval.problems and self.eval_verifier == "none":
            raise ValueError("evaluation needs a verifier: name one in eval.verifier, or set eval.problems = 0")
        return self


def _recorded_scorers(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tables of a recorded run's scorers. One that the run called without a table gets an empty one."""
    reward = recorded.get("reward", {})
    tables = dict(reward.get("scorers", {}))
    if reward.get("scorer"):
        tables.setdefault(reward["scorer"], {})
    return tables
