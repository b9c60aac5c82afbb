"""Gradient checkpointing. That of transformers needs training mode, which would turn a policy's dropout on."""

from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rewardhub.errors import InputError

# ZeRO 3 has emptied the weights by the time that torch would compare their shapes.
recomputed = partial(checkpoint, use_reentrant=False, determinism_check="none")


def recompute_layers(model: Any, **checkpoint_options: Any) -> None:
    """Keep only each layer's input for the backward pass."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise InputError(f"a {model.config.model_type} model has no gradient checkpointing")
    for layer in layers:
        layer.forward = partial(recomputed, layer.forward, **checkpoint_options)
