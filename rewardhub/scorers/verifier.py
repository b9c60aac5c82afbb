"""The `math` and `code` scorers: 1 for a right response, 0 for a wrong one."""

import asyncio
import os
from importlib.metadata import version

from pydantic import Field

from rewardhub.plumbing.config import Incidental, PerReplica
from rewardhub.scorers.base import Scorer, ScorerConfig, fault_in, together
from rewardhub.scorers.cache import Cache
from rewardhub.types import Group, GroupResults, Kind, Result, Rollout, Scalar, ScorerInfo
from rewardhub.verifiers import Verifier
from rewardhub.verifiers.code import CodeVerifier
from rewardhub.verifiers.math import MathVerifier

_PROBE, _PROBE_RESPONSE = Group("", answer="0.5", tests=["pass"]), "```python\npass\n```\n\\boxed{1/2}"


class VerifierScorer(Scorer):
    def __init__(self, verifier: Verifier, workers: int, revision: str = "") -> None:
        self._verifier, self._workers = verifier, workers
        self.info = ScorerInfo(Kind.SCALAR, revision=revision, sees_answer=True, is_verifier=True)

    async def score(self, group: Group) -> GroupResults:
        if abstention := await self._verifier.cannot_check(group):
            return GroupResults([abstention] * len(group.rollouts))
        distinct = list(dict.fromkeys(group.rollouts))
        places = asyncio.Semaphore(self._workers)  # so that a large group takes turns with other callers and probes
        results = dict(zip(distinct, await together(self._check(group, r, places) for r in distinct), strict=True))
        return GroupResults([results[rollout] for rollout in group.rollouts])

    async def _check(self, group: Group, rollout: Rollout, places: asyncio.Semaphore) -> Result:
        async with places:
            return Scalar(0.0) if rollout.truncated else await self._verifier.check(group, rollout.response)

    async def probe(self) -> str | None:
        return fault_in(await self._verifier.check(_PROBE, _PROBE_RESPONSE))

    async def close(self) -> None:
        await self._verifier.close()


class _VerifierConfig(ScorerConfig):
    workers: Incidental[int] = Field(min(os.cpu_count() or 1, 8), ge=1)
    timeout: PerReplica[float] = Field(5.0, gt=0)  # seconds for one answer, or one test


class MathConfig(_VerifierConfig):
    def build(self, cache: Cache) -> Scorer:
        return VerifierScorer(
            MathVerifier(self.workers, self.timeout), self.workers, f"math-verify {version('math-verify')}"
        )


class CodeConfig(_VerifierConfig):
    memory_mb: int = Field(1024, ge=64)

    def build(self, cache: Cache) -> Scorer:
        return VerifierScorer(CodeVerifier(self.workers, self.timeout, self.memory_mb), self.workers)
