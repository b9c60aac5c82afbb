"""One queue in front of a model, which fills its forward passes from every request that is waiting."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from rewardhub.plumbing.output import without_message
from rewardhub.types import Abstention, Reason, Usage

log = logging.getLogger(__name__)

Item = TypeVar("Item", bound=Hashable)
Output = tuple[Any, Usage]  # what the model made of an item, or an abstention; and the work that it added

_PASSES_A_BATCH = 16  # enough to fill passes and find shared prefixes, and few enough that early callers return early
_INPUTS_A_JOB = 64  # a larger group takes turns with other callers, and can be dropped part-way
_FEWEST_PASS_TOKENS = 64


class BatchedModel(ABC, Generic[Item]):
    """Only the batcher's thread calls these, so a tokenizer is never shared between threads."""

    @abstractmethod
    def encode(self, inputs: Sequence[Any]) -> list[Item]: ...

    @abstractmethod
    def tokens(self, item: Item) -> int: ...

    @abstractmethod
    def compute(self, items: Sequence[Item], pass_tokens: int) -> list[Output]:
        """An output for each of these distinct items, from passes of about `pass_tokens` tokens."""


@dataclass
class _Job:
    inputs: Sequence[Any]
    alone: bool
    outputs: Future[list[Output]] = field(default_factory=Future)


class Batcher:
    def __init__(self, model: BatchedModel[Any], pass_tokens: int) -> None:
        self._model, self._pass_tokens = model, pass_tokens
        self._waiting: deque[_Job] = deque()
        self._thread = ThreadPoolExecutor(1, type(model).__name__)

    async def run(self, inputs: Sequence[Any], alone: bool = False) -> list[Output]:
        """An output for each input. With `alone`, no other request shares their passes and shifts their rounding."""
        outputs: list[Output] = []
        for start in range(0, len(inputs), _INPUTS_A_JOB):
            self._waiting.append(job := _Job(inputs[start : start + _INPUTS_A_JOB], alone))
            self._thread.submit(self._next_batch)  # finds nothing to do if an earlier batch has taken this job along
            outputs += await asyncio.wrap_future(job.outputs)
        return outputs

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _next_batch(self) -> None:
        batch = self._take_jobs()
        distinct = list(dict.fromkeys(item for _, items in batch for item in items))
        outputs = dict(zip(distinct, self._compute(distinct, self._pass_tokens), strict=True)) if distinct else {}
        for job, items in batch:
            own = []
            for item in items:
                own.append(outputs[item])
                outputs[item] = outputs[item][0], Usage()  # its copies cost nothing
            job.outputs.set_result(own)

    def _take_jobs(self) -> list[tuple[_Job, list[Any]]]:
        batch: list[tuple[_Job, list[Any]]] = []
        tokens = 0
        while self._waiting:
            if batch and (self._waiting[0].alone or batch[0][0].alone or tokens >= _PASSES_A_BATCH * self._pass_tokens):
                break
            job = self._waiting.popleft()
            if not job.outputs.set_running_or_notify_cancel():
                continue  # its caller has gone
            try:
                items = self._model.encode(job.inputs)
            except BaseException as error:  # a panic in a Rust tokenizer is no Exception
                job.outputs.set_exception(error if isinstance(error, Exception) else RuntimeError(error))
            else:
                batch.append((job, items))
                tokens += sum(map(self._model.tokens, items))
        return batch

    def _compute(self, items: list[Any], pass_tokens: int) -> list[Output]:
        """Halves the passes when memory runs out, and the batch on other errors, so that an item fails alone."""
        try:
            return self._model.compute(items, pass_tokens)
        except BaseException as error:  # retried below, once the traceback has let go of the pass's tensors
            failure, lacks_memory = f"{type(error).__name__}: {error}"[:500], _is_out_of_memory(error)
            logged = without_message(error)
        if lacks_memory and pass_tokens > _FEWEST_PASS_TOKENS:
            log.warning("out of memory: trying passes of %d tokens", pass_tokens // 2)
            return self._compute(items, pass_tokens // 2)
        if len(items) == 1:
            log.error("a rollout could not be scored: %s", logged)
            return [(Abstention(Reason.SCORER_FAILED, failure), Usage())]
        half = len(items) // 2
        return self._compute(items[:half], pass_tokens) + self._compute(items[half:], pass_tokens)


def _is_out_of_memory(error: BaseException) -> bool:
    import torch

    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)
