"""A causal token classifier, run over packs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rewardhub.errors import InputError
from rewardhub.models.attention import TREE_ATTENTION, is_packable, passes
from rewardhub.models.loading import stated_window
from rewardhub.models.packing import Pack, TokenPath, pack_paths

_DEFAULT_WINDOW = 4096  # for architectures that state none


def window_of(config: Any) -> int:
    return stated_window(config) or _DEFAULT_WINDOW


def require_causal(config: Any, model: str) -> None:
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise InputError(f"{model} is an encoder, whose steps would see later ones: choose a causal language model")


class Classifier:
    """The first class is bad, and the last is good."""

    def __init__(self, network: Any) -> None:
        self.network, self._is_packable = network, is_packable(network.config)
        if self._is_packable:
            network.set_attn_implementation(TREE_ATTENTION)

    def pack(self, paths: Sequence[TokenPath], pack_tokens: float) -> list[Pack]:
        """An architecture that cannot be packed gets one chain a pack."""
        return pack_paths(paths, pack_tokens if self._is_packable else 0)

    def pass_size(self, pack: Pack, pass_tokens: int) -> int:
        """The size that cuts a pack into even passes of at most `pass_tokens`. At 0, or unpacked, it is run whole."""
        size = len(pack.token_ids)
        return math.ceil(size / math.ceil(size / pass_tokens)) if pass_tokens and self._is_packable else size

    def logits(self, pack: Pack, wrapped_network: Any = None, pass_tokens: int | None = None) -> torch.Tensor:
        """The class logits of every token of a pack. Training passes its wrapped network."""
        network = wrapped_network or self.network
        if not self._is_packable:
            return network(torch.tensor([pack.token_ids], device=_device(network)), use_cache=False).logits[0].float()
        return torch.cat(
            [network(**inputs).logits[0] for inputs in passes(pack, _device(network), pass_tokens)]
        ).float()

    @torch.inference_mode()
    def probabilities(self, pack: Pack, pass_tokens: int | None = None) -> torch.Tensor:
        return self.logits(pack, pass_tokens=pass_tokens).cpu().double().softmax(-1)


def _device(network: torch.nn.Module) -> torch.device:
    return next(network.parameters()).device
