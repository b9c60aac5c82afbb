"""Changing how a model's layers run: recomputed in the backward pass, or compiled."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rewardhub.errors import InputError
from rewardhub.models.copies import is_sharded
from rewardhub.models.fast_paths import ROUNDING, Disagreement, FastPaths, require_close

# ZeRO 3 has emptied the weights by the time that torch would compare their shapes.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


def layers_of(model: Any) -> list[torch.nn.Module]:
    """Return the repeated layers of a transformers model."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def recompute_layers(model: Any, **checkpoint_options: Any) -> None:
    """Keep only each layer's input for the backward pass.

    transformers' own gradient checkpointing needs training mode, which would turn a policy's dropout on.
    """
    if not (layers := layers_of(model)):
        raise InputError(f"a {model.config.model_type} model has no gradient checkpointing")
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward, **checkpoint_options)


def compile_layers(
    model: Any, probe: Callable[[], torch.Tensor], fast_paths: FastPaths, also: Sequence[Any] = ()
) -> None:
    """Compile the model's layers for inputs of any length, and undo that unless `probe` still gives the same rows.

    Layers of one class share their compiled code, so the cost is that of one layer. `also` holds further objects whose
    `forward` is to be compiled.
    """
    parts = [*layers_of(model), *also]
    plain = [part.forward for part in parts]

    def compile_and_compare() -> None:
        if any(map(is_sharded, model.parameters())):
            raise Disagreement("ZeRO 3 gathers weights in the middle of a layer")
        expected = probe()
        for part in parts:
            part.forward = torch.compile(part.forward, dynamic=True)
        require_close(probe(), expected, ROUNDING[model.dtype], "the outputs")

    if not fast_paths.allows("compiled layers", compile_and_compare):
        for part, forward in zip(parts, plain, strict=True):
            part.forward = forward
