"""The log-probabilities of sampled tokens, with no padding computed and few logits held at once."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.functional import cross_entropy, linear

from rewardhub.models.attention import TREE_ATTENTION, is_packable, passes
from rewardhub.models.packing import pack_paths
from rewardhub.models.recompute import recompute_layers, recomputed
from rewardhub.rollout.sampler import Sample, pad

LOGITS_AT_ONCE = 2**26  # 256 MB in float32


class Logprobs(torch.nn.Module):
    """Of any causal language model. One that can be packed computes each prompt once for all its responses."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.head = _Head.of(model)

    def recompute_layers(self) -> None:
        recompute_layers(self.model, context_fn=self._pass_and_recomputation, preserve_rng_state=False)

    def forward(self, samples: Sequence[Sample], temperature: float) -> torch.Tensor:
        """One value for each response token, sample after sample."""
        device = next(self.parameters()).device
        body = self.model.base_model if self.head else self.model
        if is_packable(self.model.config):
            [pack] = pack_paths([(tuple(s.prompt), tuple(s.response[:-1])) for s in samples], math.inf)
            [inputs] = passes(pack, device)
            rows = []
            for index, sample in enumerate(samples):
                prompt_end, end = pack.segment_ends[index]
                rows += [prompt_end, *range(end - len(sample.response) + 2, end + 1)]
        else:  # padded on the right, where a causal model never looks
            ids, mask = pad([sample.prompt + sample.response[:-1] for sample in samples], "right", device)
            inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
            starts = [index * ids.shape[1] + len(sample.prompt) - 1 for index, sample in enumerate(samples)]
            rows = [at + n for at, sample in zip(starts, samples, strict=True) for n in range(len(sample.response))]
        with self._attention():
            states = body(**inputs)[0].flatten(0, 1).index_select(0, torch.tensor(rows, device=device))
        tokens = torch.tensor([token for sample in samples for token in sample.response], device=device)
        return self.head(states, tokens, temperature) if self.head else _picked(states, tokens, temperature)

    @contextmanager
    def _attention(self) -> Iterator[None]:
        """The same model samples with its usual attention."""
        config = self.model.config
        usual = config._attn_implementation
        if is_packable(config):
            config._attn_implementation = TREE_ATTENTION
        try:
            yield
        finally:
            if is_packable(config):
                config._attn_implementation = usual

    def _pass_and_recomputation(self) -> tuple[Any, Any]:
        return nullcontext(), self._attention()


class _Head(torch.nn.Module):
    """A model's output layer, over a few tokens at a time. It is one call of one module, as ZeRO 3 needs."""

    def __init__(self, layer: torch.nn.Linear, config: Any) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._cap = getattr(config, "final_logit_softcapping", None)

    @classmethod
    @torch.no_grad()
    def of(cls, model: Any) -> "_Head | None":
        """None for a model that does more with its last hidden state, whose own logits must then be used."""
        layer = model.get_output_embeddings()
        if not isinstance(layer, torch.nn.Linear) or model.base_model is model:
            return None
        head, probe = cls(layer, model.config.get_text_config()), torch.tensor([[3, 4]], device=model.device)
        states, logits = (part(input_ids=probe, use_cache=False)[0] for part in (model.base_model, model))
        if states.shape[-1] != layer.in_features or logits.shape[-1] != layer.out_features:
            return None
        return head if torch.allclose(head._logits(states).float(), logits.float(), rtol=1e-3, atol=1e-5) else None

    def forward(self, states: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
        size = max(1, LOGITS_AT_ONCE // len(self.weight))
        if len(tokens) <= size:
            return self._logprobs(states, tokens, temperature)
        chunks = zip(states.split(size), tokens.split(size), strict=True)
        return torch.cat([recomputed(self._logprobs, *chunk, temperature) for chunk in chunks])

    def _logprobs(self, states: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
        return _picked(self._logits(states), tokens, temperature)

    def _logits(self, states: torch.Tensor) -> torch.Tensor:
        logits = linear(states, self.weight, self.bias)
        logits = logits if self._scale == 1 else logits * self._scale
        return self._cap * torch.tanh(logits / self._cap) if self._cap else logits


def _picked(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = logits.float()
    return -cross_entropy(logits if temperature == 1 else logits / temperature, tokens, reduction="none")
