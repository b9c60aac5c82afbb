"""Attention over a pack's tree, block by block.

A dense mask costs the square of the pack. But a stretch of neighbouring tokens can see only itself and the
ancestors of its first token, so each block attends to those keys alone. For the same reason a pack of any size can be
run in several passes, with only those ancestors' keys and values carried from one to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from rewardhub.models.packing import Pack

TREE_ATTENTION = "rewardhub_tree"
# Architectures tested to honour this attention and position ids. Others, such as those with ALiBi, a sliding
# window or recurrent layers, would give other logits without complaint.
PACKABLE = frozenset({"gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3"})
# Small blocks skip more keys; on a GPU each block also costs its kernel launches.
_CPU_BLOCK, _GPU_BLOCK = 192, 1024


def is_packable(config: Any) -> bool:
    # These rotary embeddings depend on the longest position in the pass, and so on a sequence's neighbours.
    rescales = (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope")
    return config.model_type in PACKABLE and not getattr(config, "sliding_window", None) and not rescales


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: torch.Tensor
    visible: torch.Tensor | None  # [query, key]; None for one branch, which takes the faster causal kernel
    biases: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)  # made once for all layers

    def bias(self, heads_per_key: int, dtype: torch.dtype) -> torch.Tensor:
        assert self.visible is not None
        if dtype not in self.biases:
            self.biases[dtype] = torch.where(self.visible, 0, -torch.inf).to(dtype).repeat(heads_per_key, 1)
        return self.biases[dtype]


@dataclass(frozen=True)
class _Tree:
    blocks: list[_Block]
    past: dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]]  # each layer's keys and values from earlier passes
    kept: torch.Tensor  # the keys that later passes see


def passes(pack: Pack, device: torch.device, pass_tokens: int | None = None) -> Iterator[dict[str, Any]]:
    """The arguments of each forward pass over a pack, to be run in order. By default there is one."""
    ends, size = torch.tensor(pack.subtree_ends()), len(pack.token_ids)
    block_size = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    carried = torch.arange(0)
    past: dict[torch.nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}
    for start, stop in pairwise([*range(0, size, pass_tokens or size), size]):
        present, blocks = torch.cat([carried, torch.arange(start, stop)]), []
        for first, last, is_causal in _stretches(pack.positions, start, stop, block_size):
            keys = torch.nonzero((ends[present] > first) & (present < last))[:, 0]
            visible = None
            if not is_causal:
                seen, queries = present[keys], torch.arange(first, last, device=device)[:, None]
                visible = (seen.to(device) <= queries) & (queries < ends[seen].to(device))
            blocks.append(_Block(slice(first - start, last - start), keys.to(device), visible))
        kept = torch.nonzero(ends[present] > stop)[:, 0]
        carried = present[kept]
        yield {
            "input_ids": torch.tensor([pack.token_ids[start:stop]], device=device),
            "position_ids": torch.tensor([pack.positions[start:stop]], device=device),
            "tree": _Tree(blocks, past, kept.to(device)),
            "use_cache": False,
        }


def _stretches(positions: list[int], start: int, stop: int, size: int) -> Iterator[tuple[int, int, bool]]:
    """Each long branch alone, unless it has more ancestors than tokens; what lies between, in even blocks."""
    forks = [index for index in range(start + 1, stop) if positions[index] != positions[index - 1] + 1]
    branches = [(a, b) for a, b in pairwise([start, *forks, stop]) if b - a >= max(positions[a], size // 4)]
    for first, last in [*branches, (stop, stop)]:
        yield from ((a, b, False) for a, b in pairwise([*range(start, first, size), first]))
        if last > first:
            yield first, last, True
        start = last


def _tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree: _Tree,  # required, so that a model which drops it fails instead of mixing branches
    dropout: float = 0.0,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    if module in tree.past:
        key, value = (torch.cat(pair, dim=2) for pair in zip(tree.past.pop(module), (key, value), strict=True))
    if len(tree.kept):
        tree.past[module] = key.index_select(2, tree.kept), value.index_select(2, tree.kept)
    outputs, heads, key_heads = [], query.shape[1], key.shape[1]
    lengths = [block.queries.stop - block.queries.start for block in tree.blocks]
    # One gather and one split for all blocks: a slice for each would cost a full-size gradient each.
    seen, counts = torch.cat([block.keys for block in tree.blocks]), [len(block.keys) for block in tree.blocks]
    keys, values = (states.index_select(2, seen).split(counts, dim=2) for states in (key, value))
    for block, length, q, k, v in zip(tree.blocks, lengths, query.split(lengths, dim=2), keys, values, strict=True):
        if block.visible is None:  # the causal kernel wants a query for each key
            q = pad(q, (0, 0, len(block.keys) - length, 0))
            outputs.append(sdpa_attention_forward(module, q, k, v, None, dropout, scaling, True)[0][:, -length:])
        else:  # heads that share a key become more queries, so that it is not copied for each
            q, bias = q.reshape(1, key_heads, -1, q.shape[-1]), block.bias(heads // key_heads, v.dtype)
            output = scaled_dot_product_attention(q, k, v, bias, dropout, scale=scaling)
            outputs.append(output.reshape(1, heads, length, -1).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(TREE_ATTENTION, _tree_attention)
