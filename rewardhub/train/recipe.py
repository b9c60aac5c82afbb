"""A GRPO run's settings. Everything that defines the reward source is in one section."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardhub.config import Settings
from rewardhub.credit import make_rule, plugin_rule
from rewardhub.data.records import FieldName
from rewardhub.plugins import RULE_GROUP, code_version, find_plugin
from rewardhub.server.config import ServerConfig
from rewardhub.steps import Splitter
from rewardhub.train.optimize import OptimizerSettings
from rewardhub.types import Aggregation

Average = Literal["token", "sequence"]

# The two rules that learn from a teacher instead of a scorer.
DISTILL, DISTILL_ON_POLICY = "distill", "distill-on-policy"


class PolicySettings(Settings):
    model: str
    system_prompt: str | None = None
    prompt: str = Field("{problem}", pattern=r"\{problem\}")  # only that placeholder is replaced
    chat: bool | None = None  # use the chat template; by default, if the tokenizer has one
    chat_options: dict[str, Any] = Field(default_factory=dict)  # for the template, such as enable_thinking


class DataSettings(Settings):
    train: str
    eval: str | None = None  # without it, `eval.problems` training problems are held out
    columns: dict[FieldName, str] = Field(default_factory=dict)  # of `train`, for fields under other names
    eval_columns: dict[FieldName, str] = Field(default_factory=dict)


class VllmSettings(Settings):
    url: str = Field(pattern=r"^https?://")  # a server of the policy's model, for this run alone
    weights_dir: Path | None = None  # where weights are handed over; by default the run's folder
    max_logprob_gap: float = Field(0.2, gt=0)  # the most that it may differ from the trainer, as a mean over tokens
    seeded: bool = True  # sends a seed with each request
    concurrency: int = Field(256, ge=1)  # groups in flight for each process
    timeout: float = Field(3600.0, gt=0)  # seconds for one group


class SamplingSettings(Settings):
    problems: int = Field(ge=1)  # a step, over all processes
    group_size: int = Field(ge=2)
    max_tokens: int = Field(ge=1)
    prefix: bool = False  # rollouts are meant to be cut at `max_tokens`, as in RLPIR
    temperature: float = Field(1.0, gt=0)
    batch_size: int = Field(64, ge=1)  # sequences generated at once
    vllm: VllmSettings | None = None  # samples there instead of with transformers


class RewardSettings(Settings):
    scorer: str | None = None
    rule: str = "outcome"
    options: dict[str, Any] = Field(default_factory=dict)  # the rule's
    rule_version: str | None = None  # filled in for a plugin, so that a run does not go on under an edited rule
    verifier: str = "math"  # gives the outcomes and the accuracy; "none" for data without answers
    teacher: str | None = None  # the model for on-policy distillation
    splitter: Splitter | None = None
    aggregation: Aggregation | None = None
    server: str | None = None  # HOST:PORT; without it, `scorers` are served from this process
    scorers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    cache: Path | None = None  # of that server
    cache_mb: float = Field(1024, gt=0)
    timeout: float = Field(3600.0, gt=0)  # seconds for one group
    patience: float = Field(900.0, ge=0)  # seconds to wait for a server that has gone
    max_failure_rate: float = Field(0.5, ge=0, le=1)

    @model_validator(mode="before")
    @classmethod
    def _note_the_rules_version(cls, table: Any) -> Any:
        rule = table.get("rule") if isinstance(table, dict) else None
        if isinstance(rule, str) and find_plugin(RULE_GROUP, rule, (DISTILL, DISTILL_ON_POLICY)):
            return {"rule_version": code_version(plugin_rule(rule))} | table
        return table

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if bool(self.teacher) != (self.rule == DISTILL_ON_POLICY):
            raise ValueError(f"teacher and the rule {DISTILL_ON_POLICY} go together")
        if self.server and self.cache:
            raise ValueError("cache is for a server in this process: give --cache to `rewardhub serve` instead")
        if not self.distils:
            make_rule(self.rule, self.options)
            if not self.scorer:
                raise ValueError("scorer: Field required")
        elif self.scorer or self.options or not self.verifier_name:
            raise ValueError(f"the rule {self.rule} takes no scorer and no options, and needs a verifier for metrics")
        return self

    @property
    def distils(self) -> bool:
        return self.rule in (DISTILL, DISTILL_ON_POLICY)

    @property
    def scorer_name(self) -> str:
        return self.scorer or self.verifier

    @property
    def verifier_name(self) -> str | None:
        return None if self.verifier == "none" else self.verifier

    def server_config(self) -> ServerConfig:
        return ServerConfig.model_construct(scorers=self.scorers, cache=self.cache, cache_mb=self.cache_mb)


class TrainSettings(OptimizerSettings):
    steps: int = Field(ge=1)
    learning_rate: float = Field(1e-6, gt=0)
    average: Average = "token"
    clip: float = Field(0.2, gt=0)
    kl: float = Field(0.0, ge=0)  # the weight of the KL term to the starting policy
    importance_cap: float = Field(2.0, ge=1)  # on the weight that corrects for vLLM's probabilities
    epochs: int = Field(1, ge=1)  # passes over each step's rollouts
    minibatches: int = Field(1, ge=1)  # updates in each pass
    micro_batch_size: int = Field(4, ge=1)  # sequences in one forward pass; does not change the gradient
    save_final: bool = True
    trackers: list[Literal["tensorboard", "wandb"]] = Field(default_factory=list)
    logged_groups: int = Field(1, ge=0)  # written to rollouts.jsonl each step


class EvalSettings(Settings):
    problems: int = Field(128, ge=0)  # 0 turns evaluation off
    every: int = Field(0, ge=0)  # 0 evaluates only before and after
    samples: int = Field(1, ge=1)
    temperature: float = Field(0.0, ge=0)  # 0 is greedy
    max_tokens: int | None = Field(None, ge=1)  # by default as in sampling
    batch_size: int | None = Field(None, ge=1)  # by default what fits in the memory that sampling takes
    verifier: str | None = None  # by default the reward's


class Recipe(Settings):
    seed: int = Field(0, ge=0)
    policy: PolicySettings
    data: DataSettings
    sampling: SamplingSettings
    reward: RewardSettings
    train: TrainSettings
    eval: EvalSettings = EvalSettings()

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
