"""Writing a model's checkpoint from weights that are held apart from it."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig


def save_network(network: Any, weights: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Write `weights` as a checkpoint of the network's architecture, which loads in their precision."""
    if not network.can_generate():
        network.save_pretrained(folder, state_dict=dict(weights))
    else:  # transformers refuses to save some of the generation defaults that it loads
        own, network.generation_config = network.generation_config, GenerationConfig()
        network.save_pretrained(folder, state_dict=dict(weights))
        network.generation_config = own
        own.to_json_file(folder / "generation_config.json")
    config = copy.deepcopy(network.config)  # it names the precision of the passes, which the weights need not have
    config.dtype = config.get_text_config().dtype = max(weights.values(), key=torch.numel).dtype
    config.save_pretrained(folder)
