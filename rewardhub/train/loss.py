"""The GRPO loss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from rewardhub.credit.base import Floats
from rewardhub.rollout.sampler import Sample
from rewardhub.train.recipe import Average, TrainSettings


@dataclass
class MicroBatch:
    """Each tensor has one value a response token, sample after sample."""

    samples: Sequence[Sample]
    advantages: torch.Tensor
    weights: torch.Tensor  # in the loss; their sum over a whole update is its one normaliser
    sampler_logprobs: torch.Tensor | None = None  # if another program sampled
    old_logprobs: torch.Tensor | None = None  # None while the policy is still the one that sampled
    reference_logprobs: torch.Tensor | None = None

    @classmethod
    def of(
        cls, samples: Sequence[Sample], advantages: Sequence[Floats], average: Average, device: torch.device
    ) -> "MicroBatch":
        def joined(rows: Sequence[Floats | list[float]]) -> torch.Tensor:
            assert [len(row) for row in rows] == [len(sample.response) for sample in samples]
            return torch.tensor(np.concatenate(rows), dtype=torch.float32, device=device)

        weights = [np.full(len(s.response), weight_of(s, average) / len(s.response)) for s in samples]
        logprobs = [sample.logprobs for sample in samples if sample.logprobs]
        return cls(samples, joined(advantages), joined(weights), joined(logprobs) if logprobs else None)


def weight_of(sample: Sample, average: Average) -> int:
    return len(sample.response) if average == "token" else 1


def grpo_loss(
    logprobs: torch.Tensor, batch: MicroBatch, settings: TrainSettings
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The weighted sum of `-w min(r A, clip(r) A) + beta KL` over tokens, and the same sums of its diagnostics.

    `w` corrects for a separate sampler: the trainer's probability before the update over the sampler's, capped.
    """
    old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    unclipped = ratio * batch.advantages
    clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip) * batch.advantages
    token_losses = -torch.minimum(unclipped, clipped)
    diagnostics = {"clip_rate": clipped < unclipped}
    if batch.sampler_logprobs is not None:
        log_w = old_logprobs - batch.sampler_logprobs
        token_losses = token_losses * log_w.exp().clamp(max=settings.importance_cap)
        diagnostics |= {"sampler_gap": log_w.abs(), "importance_cap_rate": log_w.exp() > settings.importance_cap}
    if batch.reference_logprobs is not None:
        log_q = batch.reference_logprobs - logprobs
        diagnostics["kl"] = log_q.exp() - log_q - 1
        token_losses = token_losses + settings.kl * diagnostics["kl"]
    sums = {name: (batch.weights * values.detach()).sum() for name, values in diagnostics.items()}
    return (batch.weights * token_losses).sum(), sums
