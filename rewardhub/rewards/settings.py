"""The settings that define a reward source."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from rewardhub.credit import make_rule, plugin_rule
from rewardhub.errors import InputError
from rewardhub.plumbing.config import Incidental, Settings
from rewardhub.plumbing.fingerprint import ON_A_SERVER
from rewardhub.plumbing.plugins import RULE_GROUP, code_version, find_plugin
from rewardhub.scorers.base import ScorerConfig
from rewardhub.scorers.registry import scorer_config
from rewardhub.server.config import ServerConfig
from rewardhub.text.steps import Splitter
from rewardhub.types import Aggregation

# The two rules that learn from a teacher instead of a scorer.
DISTILL, DISTILL_ON_POLICY = "distill", "distill-on-policy"


class RewardSettings(Settings):
    scorer: str | None = None
    rule: str = "outcome"
    options: dict[str, Any] = Field(default_factory=dict)  # the rule's
    rule_version: str | None = None  # filled in for a plugin, so that a run does not go on under an edited rule
    verifier: str = "math"  # gives the outcomes and the accuracy; "none" for data without answers
    teacher: str | None = None  # the model for on-policy distillation
    splitter: Splitter | None = None
    aggregation: Aggregation | None = None
    server: Incidental[str | None] = None  # HOST:PORT; without it, `scorers` are served from this process
    scorers: dict[str, dict[str, Any]] = Field(default_factory=dict)
    cache: Incidental[Path | None] = None  # of that server
    cache_mb: Incidental[float] = Field(1024, gt=0)
    timeout: Incidental[float] = Field(3600.0, gt=0)  # seconds for one group
    patience: Incidental[float] = Field(900.0, ge=0)  # seconds to wait for a server that has gone
    max_failure_rate: Incidental[float] = Field(0.5, ge=0, le=1)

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
    def samples_the_policy(self) -> bool:
        """Whether training samples rollouts. Supervised distillation reads the worked solutions instead."""
        return self.rule != DISTILL

    @property
    def scorer_name(self) -> str:
        return self.scorer or self.verifier

    @property
    def verifier_name(self) -> str | None:
        return None if self.verifier == "none" else self.verifier

    def server_config(self) -> ServerConfig:
        return ServerConfig.model_construct(scorers=self.scorers, cache=self.cache, cache_mb=self.cache_mb)

    def with_precisions(self, names: Iterable[str], recorded: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return a copy whose tables state the precision of these scorers' models, if this process serves them.

        `recorded` holds an earlier run's tables, by name.
        """
        if self.server:
            return self
        tables = dict(self.scorers)
        for name in names:
            config = self._config_of(name)
            if config and (precisions := config.stated_precisions(recorded.get(name))):
                tables[name] = tables.get(name, {}) | precisions
        return self.model_copy(update={"scorers": tables})

    def decisive_values(self, replica: bool) -> dict[str, Any]:
        """Count each scorer's table through its config class, whose marks say which of its keys decide."""
        if self.server:
            return {"scorers": ON_A_SERVER}
        return {"scorers": {name: self._config_of(name) or table for name, table in self.scorers.items()}}

    def _config_of(self, name: str) -> ScorerConfig | None:
        """Return None for a scorer that cannot be made. Loading it reports why, and a finished run never loads it."""
        try:
            return scorer_config(name, self.scorers.get(name, {}))
        except InputError:
            return None
