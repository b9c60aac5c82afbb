"""Low-rank adapters, which are merged into whatever is saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D


def add_lora(model: Any, rank: int, heads: Sequence[str] = ()) -> None:
    """In place, on every linear layer but the output's. Nothing else is trained but the children named in `heads`."""
    # Not peft's "all-linear", which also wraps fused experts, in a form that `merged_weights` does not know.
    outputs = [model.get_output_embeddings(), *map(model.get_submodule, heads)]
    linear = [n for n, m in model.named_modules() if isinstance(m, torch.nn.Linear | Conv1D) and m not in outputs]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=linear), model)
    for head in heads:
        model.get_submodule(head).requires_grad_(True)


@contextmanager
def casting_frozen_weights_once(model: Any) -> Iterator[None]:
    """For sampling. Autocast keeps its copies only of trained weights, and would cast the others for every token."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    for weight in frozen:
        weight.requires_grad_(True)
    try:
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


@torch.no_grad()
def merged_weights(model: Any) -> dict[str, torch.Tensor]:
    """A plain model's state dict. Merging in place and back would shift the weights by rounding."""
    weights = {name.replace(".base_layer.", "."): w for name, w in model.state_dict().items() if ".lora_" not in name}
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            weights[f"{name}.weight"] = (weights[f"{name}.weight"] + layer.get_delta_weight("default")).cpu()
    return weights
