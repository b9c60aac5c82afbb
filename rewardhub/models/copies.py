"""Copies of a model in another precision, or whole where ZeRO 3 has sharded it."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def is_sharded(weight: torch.Tensor) -> bool:
    """Whether ZeRO 3 holds this parameter in shards."""
    return hasattr(weight, "ds_id")


def whole(weight: torch.Tensor) -> torch.Tensor:
    """Return a parameter's values. If it is sharded they are gathered, and so every process must call this."""
    if not is_sharded(weight):
        return weight.detach()
    from deepspeed import zero

    with zero.GatheredParameters(weight):
        return weight.detach().clone()


def frozen_copy(model: Any, values_of: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Copy a model with other values for its parameters, and without ever holding a copy of the original ones.

    The two share their config, so that `laid_out` applies to both.
    """
    replaced = {id(w): torch.nn.Parameter(values_of(w), requires_grad=False) for w in model.parameters()}
    configs = {id(module.config): module.config for module in model.modules() if hasattr(module, "config")}
    return copy.deepcopy(model, memo=replaced | configs)
