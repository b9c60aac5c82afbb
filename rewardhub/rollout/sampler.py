"""Sampling with transformers: each prompt is read once, and a finished response leaves the batch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import Cache

from rewardhub.errors import InputError, RewardHubError
from rewardhub.rollout.settings import SamplingSettings


@dataclass(frozen=True)
class Sample:
    prompt: list[int]
    response: list[int]  # with its end token, if it has one
    truncated: bool
    logprobs: list[float] | None = None  # of the response, if another program sampled it

    def cut(self, max_tokens: int) -> "Sample":
        is_cut = self.truncated or len(self.response) > max_tokens
        return Sample(self.prompt, self.response[:max_tokens], is_cut, self.logprobs and self.logprobs[:max_tokens])


SampledGroups = Iterator[tuple[int, list[Sample]]]  # each prompt's index and its samples, in the order that they end


def pad(
    rows: Sequence[Sequence[int]], side: Literal["left", "right"], device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """Ids and their mask. The mask comes from the lengths, so any id can be the padding, and be sampled."""

    def padded(tensors: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(device)

    ids = [torch.tensor(row, dtype=torch.long) for row in rows]
    return padded(ids), padded([torch.ones_like(row) for row in ids])


class Sampler(ABC):
    @abstractmethod
    def sample_groups(self, prompts: Sequence[list[int]], settings: SamplingSettings, seed: int) -> SampledGroups: ...

    def sample(self, prompts: Sequence[list[int]], settings: SamplingSettings) -> list[list[Sample]]:
        """A group of samples for each prompt, in order, from torch's global generator."""
        groups = dict(self.sample_groups(prompts, settings, int(torch.randint(2**62, []))))
        return [groups[index] for index in range(len(prompts))]


class LocalSampler(Sampler):
    def __init__(self, model: Any, end_ids: Collection[int]) -> None:
        self._model, self.end_ids = model, end_ids
        self._uses_cache = _decodes_exactly(model, uses_cache=True)
        if not self._uses_cache and not _decodes_exactly(model, uses_cache=False):
            raise InputError(f"a {model.config.model_type} model reads its padding, so it cannot be sampled in batches")

    @torch.no_grad()
    def sample_groups(self, prompts: Sequence[list[int]], settings: SamplingSettings, seed: int) -> SampledGroups:
        """Temperature 0 is greedy.

        Each response draws from a stream of its own. So neither the batch size nor the length limit changes it, and two
        policies that are alike write alike.
        """
        count, total = settings.group_size, len(prompts) * settings.group_size
        seeds = torch.randint(2**62, [total], generator=torch.Generator().manual_seed(seed)).tolist()
        groups: list[dict[int, Sample]] = [{} for _ in prompts]
        for start in range(0, total, settings.batch_size):
            rows = range(start, min(start + settings.batch_size, total))
            streams = [torch.Generator().manual_seed(seeds[row]) for row in rows]
            draws = torch.stack([torch.rand(settings.max_tokens, dtype=torch.float64, generator=s) for s in streams])
            batch = [prompts[row // count] for row in rows]
            for place, response in self._responses(batch, draws.to(self._model.device), settings.temperature):
                index, member = divmod(rows[place], count)
                groups[index][member] = Sample(prompts[index], response, truncated=response[-1] not in self.end_ids)
                if len(groups[index]) == count:
                    yield index, [groups[index][member] for member in range(count)]

    def _responses(
        self, prompts: list[list[int]], draws: torch.Tensor, temperature: float
    ) -> Iterator[tuple[int, list[int]]]:
        distinct = {ids: index for index, ids in enumerate(dict.fromkeys(map(tuple, prompts)))}
        batch = _Batch(self._model, list(distinct), self._uses_cache)
        logits = batch.next_logits()
        logits = logits[batch.keep([distinct[tuple(ids)] for ids in prompts])]
        responses: list[list[int]] = [[] for _ in prompts]
        active, limit = list(range(len(prompts))), draws.shape[1]
        for length in range(1, limit + 1):
            tokens = _drawn(logits, draws[active, length - 1], temperature)
            going = []
            for place, (row, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
                responses[row].append(token)
                if token in self.end_ids or length == limit:
                    yield row, responses[row]
                else:
                    going.append(place)
            if not going:
                return
            if len(going) < len(active):
                tokens, active = tokens[batch.keep(going)], [active[place] for place in going]
            logits = batch.next_logits(tokens)


def _drawn(logits: torch.Tensor, draws: torch.Tensor, temperature: float) -> torch.Tensor:
    """By the inverse of the cumulative distribution, in doubles so that the rarest tokens keep their chance."""
    if not logits.amax(1).isfinite().all():
        raise RewardHubError("the policy's logits are not finite")
    if not temperature:
        return logits.argmax(1)
    cumulative = (logits.float() / temperature).softmax(1).cumsum(1, dtype=torch.float64)
    return torch.searchsorted(cumulative, (1 - draws[:, None]) * cumulative[:, -1:])[:, 0]


class _Batch:
    """Sequences padded on the left. Without a cache, the model reads them whole for every token."""

    def __init__(self, model: Any, prompts: Sequence[Sequence[int]], uses_cache: bool) -> None:
        self._model, self._uses_cache = model, uses_cache
        self._ids, self._mask = pad(prompts, "left", model.device)
        self._caches: dict[str, Cache] = {}  # under the name that the model gives it, which varies

    def next_logits(self, tokens: torch.Tensor | None = None) -> torch.Tensor:
        if tokens is not None:
            self._ids = torch.cat([self._ids, tokens[:, None]], 1)
            self._mask = torch.cat([self._mask, torch.ones_like(tokens[:, None])], 1)
        new = slice(-1, None) if self._caches else slice(None)
        outputs = self._model(
            input_ids=self._ids[:, new],
            attention_mask=self._mask,
            position_ids=(self._mask.cumsum(1) - 1).clamp(min=0)[:, new],
            logits_to_keep=1,
            use_cache=self._uses_cache,
            **self._caches,
        )
        self._caches = {name: value for name, value in outputs.items() if isinstance(value, Cache)}
        return outputs.logits[:, -1]

    def keep(self, rows: list[int]) -> torch.Tensor:
        """Go on with these rows, which may repeat."""
        index = torch.tensor(rows, device=self._ids.device)
        self._ids, self._mask = self._ids[index], self._mask[index]
        for cache in self._caches.values():
            cache.reorder_cache(index)
        return index


@torch.no_grad()
def _decodes_exactly(model: Any, uses_cache: bool) -> bool:
    """Recurrent models may misread padding or a cache, and would be sampled at other probabilities than their own."""
    expected = model(input_ids=torch.tensor([[3, 4, 5]], device=model.device), use_cache=False).logits[0, -1]
    batch = _Batch(model, [[7, 6, 5, 4, 3], [3, 4]], uses_cache)
    batch.next_logits()
    batch.keep([1, 0, 1])
    logits = batch.next_logits(torch.tensor([5, 5, 5], device=model.device))[0]
    return torch.allclose(logits.log_softmax(0), expected.log_softmax(0), atol=0.02)
