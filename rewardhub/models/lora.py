"""Low-rank adapters, which are merged into whatever is saved."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

_ADAPTER = "default"


def adapted_layers(model: Any, heads: Sequence[str] = ()) -> dict[str, Any]:
    """Return the layers that get adapters, by name: every linear one but the output's and the children in `heads`."""
    # Not peft's "all-linear", which also wraps fused experts, in a form that `merged` does not know.
    outputs = [model.get_output_embeddings(), *map(model.get_submodule, heads)]
    linear = ((name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear | Conv1D))
    return {name: layer for name, layer in linear if layer not in outputs}


def add_lora(model: Any, rank: int, heads: Sequence[str] = ()) -> None:
    """Add the adapters in place. Nothing else is trained but the children named in `heads`."""
    layers = adapted_layers(model, heads)
    is_transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(layers), fan_in_fan_out=is_transposed)
    inject_adapter_in_model(config, model)
    for head in heads:
        model.get_submodule(head).requires_grad_(True)


@contextmanager
def without_adapters(model: Any) -> Iterator[None]:
    """Within the block the model computes what its base model does, which is then the KL reference for free."""
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def base_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn the state dict of a model with adapters into that of its base model."""
    return {name.replace(".base_layer.", "."): weight for name, weight in weights.items() if ".lora_" not in name}


def merged(model: Any, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Turn a state dict of `model` into that of a plain model. Merging in place and back would shift it by rounding."""
    plain = base_weights(weights)
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            down, up = (weights[f"{name}.lora_{factor}.{_ADAPTER}.weight"].float() for factor in "AB")
            change, base = layer.scaling[_ADAPTER] * up @ down, plain[f"{name}.weight"]
            plain[f"{name}.weight"] = (base + (change.T if layer.fan_in_fan_out else change)).to(base.dtype)
    return plain


def save_adapter(model: Any, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Write the adapters among `weights`, which are named as in `model`'s state dict, in peft's format."""
    model.peft_config[_ADAPTER].save_pretrained(folder)
    adapters = {name.replace(f".{_ADAPTER}.", "."): weight for name, weight in weights.items() if ".lora_" in name}
    save_file({f"base_model.model.{name}": w for name, w in adapters.items()}, folder / "adapter_model.safetensors")
