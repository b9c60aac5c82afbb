"""The types of scorer that a config can name."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from rewardhub.config import Dtype, validate
from rewardhub.errors import InputError
from rewardhub.scorers.base import ModelConfig, ScorerConfig

_CONFIG_OF_TYPE = {
    "math": "rewardhub.scorers.verifier:MathConfig",
    "code": "rewardhub.scorers.verifier:CodeConfig",
    "consistency": "rewardhub.scorers.consistency:ConsistencyConfig",
    "tfidf": "rewardhub.scorers.consistency:TfidfConfig",
    "prm": "rewardhub.scorers.prm:PrmConfig",
    "ensemble": "rewardhub.scorers.ensemble:EnsembleConfig",
    "reward-model": "rewardhub.scorers.reward_model:RewardModelConfig",
    "judge": "rewardhub.scorers.judge:JudgeConfig",
    "cascade": "rewardhub.scorers.cascade:CascadeConfig",
    "control": "rewardhub.scorers.control:ControlConfig",
    "lab-judge": "rewardhub.lab.judge:ExactJudgeConfig",
}
DEFAULT_SCORERS = ("math", "code", "consistency", "tfidf")


def scorer_config(name: str, table: Mapping[str, Any], dtype: Dtype | None = None) -> ScorerConfig:
    """Validate a scorer's table. Its `type` defaults to its name; `dtype`, if given, overrides a model's."""
    options = dict(table)
    scorer_type = str(options.pop("type", name))
    if scorer_type not in _CONFIG_OF_TYPE:
        raise InputError(
            f"scorers.{name}: unknown type {scorer_type!r}; set type to one of {', '.join(_CONFIG_OF_TYPE)}"
        )
    config = resolve_name(_CONFIG_OF_TYPE[scorer_type])
    if dtype and issubclass(config, ModelConfig):
        options["dtype"] = dtype
    return validate(config, options, f"scorers.{name}")
