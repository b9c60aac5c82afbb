"""PyTorch's FlashAttention kernel for sequences of different lengths, which exists only for CUDA and half precision.

This is the operator behind `torch.nn.attention.varlen.varlen_attn`. It is called directly because in torch 2.11 that
function takes neither shared key heads nor a count of the keys in use.
"""

import torch

from rewardhub.models.attention import Attention

_WIDEST_HEAD = 256


def is_available(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel exists for this device and precision."""
    return device.type == "cuda" and dtype == torch.bfloat16


def fits(call: Attention) -> bool:
    """Whether the kernel takes heads of this layer's width."""
    width = call.query.shape[-1]
    return width == call.value.shape[-1] and width % 8 == 0 and width <= _WIDEST_HEAD


def causal(
    call: Attention, query_bounds: torch.Tensor, key_bounds: torch.Tensor, most_queries: int, most_keys: int
) -> torch.Tensor:
    """Attend within each sequence, whose queries are the last of its keys. The result is differentiable.

    Sequence `n` has the queries from `query_bounds[n]` to `query_bounds[n + 1]`, and likewise its keys.
    """
    window = {"window_size_left": call.window - 1, "window_size_right": 0} if call.window else {}
    most_queries = max(most_queries, 2)  # at 1 the kernel takes a path that is meant for decoding
    states, sizes = (call.query, call.key, call.value), (query_bounds, key_bounds, most_queries, most_keys)
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(*states, *sizes, call.dropout, is_causal=True, return_debug_mask=False, scale=call.scale, **window)[0]


def over_ranges(
    call: Attention, query_bounds: torch.Tensor, starts: torch.Tensor, counts: torch.Tensor, most_keys: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend to ranges of a cache. Return the output, and the log of each softmax's denominator as [head, query].

    The queries of range `n`, of which all ranges have equally many, see the `counts[n]` keys from `starts[n]` on.
    `starts` has one more entry, which is not read. The result for a range without keys is undefined.
    """
    states, queries_per_range = (call.query, call.key, call.value), len(call.query) // len(counts)
    sizes = query_bounds, starts, queries_per_range, most_keys
    kernel = torch.ops.aten._flash_attention_forward
    output, log_sums, *_ = kernel(
        *states, *sizes, 0.0, is_causal=False, return_debug_mask=False, scale=call.scale, seqused_k=counts
    )
    return output, log_sums
