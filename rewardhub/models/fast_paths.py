"""Checks of the fast paths against the plain ones, on tiny inputs, before a model is used.

Whether a fast path is right depends on the architecture, the device and the libraries' versions, and a wrong one gives
other numbers without complaint. So none is trusted by name: one that fails or disagrees is left unused.
"""

import logging
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from rewardhub.models import flash
from rewardhub.models.attention import Attention, Layout, laid_out
from rewardhub.models.packing import Pack, TokenPath, pack_paths
from rewardhub.models.tree import passes
from rewardhub.plumbing.config import flattened

log = logging.getLogger(__name__)

# Relative errors that rounding explains. A token that sees the wrong context is off by a multiple of them.
ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.08}
_PROMPT = (3, 4, 5, 6, 7)
PROBE_PATHS: list[TokenPath] = [(_PROMPT, (4, 3, 6)), (_PROMPT, (7, 5, 3, 4)), ((6, 5), (7, 3, 5))]


class Disagreement(Exception):
    """A fast path does not compute what the plain one does."""


class FastPaths:
    """Runs the checks for one model, and keeps the reason why each fast path that failed is not used."""

    def __init__(self) -> None:
        self.fallbacks: dict[str, str] = {}

    def allows(self, name: str, check: Callable[[], object]) -> bool:
        """Return whether `check` runs without error. A failure is logged once, and stands for later calls."""
        if name not in self.fallbacks:
            try:
                check()
            except Exception as error:
                reason = str(error) if isinstance(error, Disagreement) else f"{type(error).__name__}: {error}"
                self.fallbacks[name] = " ".join(reason.split())[:300]
                log.warning("taking a slower path, without %s: %s", name, self.fallbacks[name])
        return name not in self.fallbacks

    def allows_flash(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether packs can be computed by FlashAttention on this device."""
        return flash.is_available(device, dtype) and self.allows("FlashAttention", lambda: _check_flash(device, dtype))

    def allows_packing(self, model: Any) -> bool:
        """Return whether this transformers model computes each sequence of a pack as it would alone."""
        return self.allows("packing", lambda: _check_packing(model))


def require_close(computed: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str) -> None:
    """Raise unless the rows of `computed` are those of `expected`, within a relative error of `tolerance`."""
    errors = (computed.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1).clamp(min=1e-20)
    if not (errors.mean() <= tolerance and errors.max() <= 4 * tolerance):
        raise Disagreement(f"{what} differ from the plain ones by up to {errors.max():.2%}")


def long_probe_paths() -> list[TokenPath]:
    """Return about 2,000 tokens to compile on, since the compiler tunes its kernels to the first size that it sees."""
    rng = random.Random(0)
    return [(_PROMPT, tuple(rng.choices(_PROMPT, k=length))) for length in range(45, 80)]


def probe_pack() -> Pack:
    """Return a tiny pack with a fork and a second root."""
    [pack] = pack_paths(PROBE_PATHS, math.inf)
    return pack


def _check_flash(device: torch.device, dtype: torch.dtype) -> None:
    """Compare outputs and gradients with those computed block by block, with and without a sliding window."""
    pack, generator, layer = probe_pack(), torch.Generator().manual_seed(0), torch.nn.Module()
    states = [torch.randn(len(pack.token_ids), 2, 16, generator=generator).to(device, dtype) for _ in range(3)]
    query, key, value = (each.requires_grad_() for each in states)
    for window in (None, 3):
        results = []
        for uses_flash in (True, False):
            [inputs] = passes(pack, device, uses_flash)
            with torch.enable_grad():
                output = inputs["layout"].attend(Attention(layer, query, key, value, window=window))
                gradients = torch.autograd.grad(output.square().sum(), states)
            results.append(torch.stack([output.detach(), *gradients]).flatten(1))
        require_close(results[0], results[1], ROUNDING[dtype], "its outputs or gradients")


class _Watched:
    """A layout that notes the window of each call, and which layer made it."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.calls: list[tuple[torch.nn.Module, int | None]] = []

    def attend(self, call: Attention) -> torch.Tensor:
        self.calls.append((call.layer, call.window))
        return self._layout.attend(call)


@torch.no_grad()
def _check_packing(model: Any) -> None:
    """Compare the last hidden states of a pack with those of its sequences run alone."""
    config, body, device = model.config.get_text_config(), model.base_model, model.device
    _check_long_range(config)
    pack = probe_pack()
    [inputs] = passes(pack, device, uses_flash=False)
    inputs["layout"] = watched = _Watched(inputs["layout"])
    was_training = model.training
    try:
        model.eval()
        with laid_out(model):
            packed = body(**inputs)[0][0]
        alone = [body(torch.tensor([sum(path, ())], device=device), use_cache=False)[0][0] for path in PROBE_PATHS]
    finally:
        model.train(was_training)
    layers, windows = [layer for layer, _ in watched.calls], {window for _, window in watched.calls}
    if not len(layers) == len(set(layers)) == config.num_hidden_layers:
        raise Disagreement(f"not every layer of a {config.model_type} model is one call of standard attention")
    may_slide = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if may_slide and (window := getattr(config, "sliding_window", None)) and window not in windows:
        raise Disagreement(f"a {config.model_type} model applies its sliding window through a mask")
    computed, expected = [], []
    for index, (prompt, response) in enumerate(PROBE_PATHS):
        end = pack.segment_ends[index][-1] + 1
        computed.append(packed[end - len(response) : end])
        expected.append(alone[index][len(prompt) :])
    require_close(torch.cat(computed), torch.cat(expected), ROUNDING[model.dtype], "the hidden states")


def _check_long_range(config: Any) -> None:
    """Refuse the mechanisms that begin to act only at lengths which no tiny input reaches."""
    rotary = flattened(getattr(config, "rope_parameters", None) or {})
    if any(key.endswith("rope_type") and kind in ("dynamic", "longrope") for key, kind in rotary.items()):
        raise Disagreement("its rotary embeddings depend on the longest sequence in a pass")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Disagreement(f"a {config.model_type} model has layers of the type {min(others)}")
