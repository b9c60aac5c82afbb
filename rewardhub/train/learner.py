"""Turns one step's rollouts and advantages into optimiser updates."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

from rewardhub.credit.base import Floats
from rewardhub.models.lora import add_lora
from rewardhub.rollout.sampler import Sample
from rewardhub.train.logprobs import Logprobs
from rewardhub.train.loss import MicroBatch, grpo_loss, weight_of
from rewardhub.train.optimize import Autocast, Optimizer
from rewardhub.train.recipe import TrainSettings

Rows = Sequence[tuple[Sample, Floats]]


class Learner:
    """`model` has the latest weights after each `learn`. Every process must make the same calls."""

    def __init__(self, accelerator: Accelerator, model: Any, settings: TrainSettings, temperature: float) -> None:
        self._accelerator, self._settings, self._temperature = accelerator, settings, temperature
        self._reference = None
        if settings.kl:
            self._reference = Autocast(Logprobs(copy.deepcopy(model)), settings).to(accelerator.device)
        if settings.lora_rank:
            add_lora(model, settings.lora_rank)
        logprobs = Logprobs(model)
        if settings.gradient_checkpointing:
            logprobs.recompute_layers()
        self.optimizer = Optimizer(accelerator, logprobs, settings)

    @torch.no_grad()
    def logprobs(self, samples: Sequence[Sample], temperature: float) -> torch.Tensor:
        return self.optimizer.model(samples, temperature)

    def learn(self, samples: Sequence[Sample], advantages: Sequence[Floats]) -> dict[str, float]:
        """Make `epochs * minibatches` updates from this process's share of a step, and return their mean measures."""
        settings, rows = self._settings, list(zip(samples, advantages, strict=True))
        minibatches = _chunks(rows, len(rows) // settings.minibatches)
        split = [self._micro_batches(minibatch) for minibatch in minibatches]
        with torch.no_grad():
            for batch in (batch for batches in split for batch in batches):
                if settings.epochs * settings.minibatches > 1:
                    batch.old_logprobs = self.logprobs(batch.samples, self._temperature)
                if self._reference:
                    batch.reference_logprobs = self._reference(batch.samples, self._temperature)
        updates = [self._update(*pair) for _ in range(settings.epochs) for pair in zip(minibatches, split, strict=True)]
        self.optimizer.gather()
        names = dict.fromkeys(name for measures in updates for name in measures)
        return {name: fmean(measures[name] for measures in updates if name in measures) for name in names}

    def _micro_batches(self, rows: Rows) -> list[MicroBatch]:
        """Without a KL term, a row whose advantages are all zero adds nothing to the gradient, and is left out."""
        settings, device = self._settings, self._accelerator.device
        taught = [row for row in rows if settings.kl or row[1].any()]
        batches = [
            MicroBatch.of([s for s, _ in chunk], [a for _, a in chunk], settings.average, device)
            for chunk in _chunks(taught, settings.micro_batch_size)
        ]
        filler = MicroBatch.of([rows[0][0].cut(1)], [np.zeros(1)], settings.average, device)
        return self.optimizer.padded(batches, replace(filler, weights=0 * filler.weights))

    def _update(self, rows: Rows, batches: list[MicroBatch]) -> dict[str, float]:
        settings = self._settings
        normaliser = self._total(sum(weight_of(sample, settings.average) for sample, _ in rows))  # with those left out
        diagnostics: Counter[str] = Counter()

        def loss_share(batch: MicroBatch) -> torch.Tensor:
            loss, sums = grpo_loss(self.optimizer.model(batch.samples, self._temperature), batch, settings)
            diagnostics.update(sums)
            return loss / normaliser

        measures = self.optimizer.update(batches, loss_share)
        computed = self._total(sum(batch.weights.sum() for batch in batches))
        return measures | {name: self._total(value) / computed for name, value in diagnostics.items() if computed}

    def _total(self, mine: Any) -> float:
        return self._accelerator.reduce(torch.as_tensor(mine, device=self._accelerator.device), "sum").item()


def _chunks(rows: Rows, size: int) -> list[Rows]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
