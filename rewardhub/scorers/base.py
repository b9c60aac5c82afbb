"""What a scorer is."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from rewardhub.plumbing.config import Dtype, Settings
from rewardhub.scorers.batcher import Batcher
from rewardhub.scorers.cache import Cache
from rewardhub.types import Abstention, Group, GroupResults, ScorerInfo

# A CPU is fastest while a pass's activations stay in its caches; a GPU needs more to be kept busy.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 1024, 8192


Value = TypeVar("Value")


async def together(work: Iterable[Coroutine[Any, Any, Value]]) -> list[Value]:
    """As `asyncio.gather`, but a failure ends the rest, and other calls get a turn while a large group starts."""
    tasks: list[asyncio.Task[Value]] = []
    try:
        for coroutine in work:
            tasks.append(asyncio.create_task(coroutine))
            await asyncio.sleep(0)
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Scorer(ABC):
    info: ScorerInfo

    @abstractmethod
    async def score(self, group: Group) -> GroupResults:
        """One result a rollout. No rollout is blank, and if `info` names a splitter, each has its steps."""

    async def probe(self) -> str | None:
        """Give the workers the smallest job, past any cache, and say what is wrong with them, if anything."""
        return None

    async def close(self) -> None:  # noqa: B027
        pass


class CompoundScorer(Scorer):
    """A scorer made of others, which is well while all of them are."""

    _parts: Sequence[Scorer]

    async def probe(self) -> str | None:
        return next(filter(None, await together(part.probe() for part in self._parts)), None)

    async def close(self) -> None:
        await together(part.close() for part in self._parts)


def fault_in(probed: object) -> str | None:
    return probed.detail if isinstance(probed, Abstention) else None


class BatchedScorer(Scorer):
    """A scorer whose model serves several groups in one pass."""

    _batcher: Batcher
    _smallest_input: ClassVar[Any]

    @abstractmethod
    async def score(self, group: Group, alone: bool = False) -> GroupResults:
        """With `alone` the group gets passes of its own, so that its scores repeat to the last bit."""

    async def probe(self) -> str | None:
        [(output, _)] = await self._batcher.run([self._smallest_input])
        return fault_in(output)

    async def close(self) -> None:
        self._batcher.close()


class ScorerConfig(Settings):
    """A scorer's table in a server config. Its module imports heavy libraries only when it builds."""

    may_vary: ClassVar[set[str]] = set()  # the settings in which replicas can differ and still give the same scores

    @property
    def decisive(self) -> dict[str, Any]:
        """Without defaults, so that a new setting changes no stored fingerprint."""
        return self.model_dump(mode="json", exclude=self.may_vary, exclude_defaults=True)

    @abstractmethod
    def build(self, cache: Cache) -> Scorer: ...


class ModelConfig(ScorerConfig):
    may_vary: ClassVar = {"model", "device", "pack_tokens", "batch_size"}  # the revision tells the model

    model: str  # a folder or a Hub name
    device: str | None = None  # by default CUDA, if there is one
    dtype: Dtype = "float32"
    pack_tokens: int | None = Field(None, ge=0)  # in one forward pass; at 0, rollouts share none

    def pass_tokens(self, device: str) -> int:
        if self.pack_tokens is not None:
            return self.pack_tokens
        return _CPU_PASS_TOKENS if device == "cpu" else _GPU_PASS_TOKENS
