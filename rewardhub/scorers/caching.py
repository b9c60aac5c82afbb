"""A model scorer whose output for a rollout depends on nothing else in the group, and is cached for each."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from rewardhub.scorers.base import BatchedScorer
from rewardhub.scorers.cache import Cache, Entry
from rewardhub.types import Abstention, Usage


class CachingScorer(BatchedScorer):
    _cache: Cache
    _identity: list[Any]  # all that decides an output, but the input

    async def _outputs(self, inputs: Sequence[tuple[Hashable, ...]], alone: bool) -> tuple[list[Any], Usage, Usage]:
        """An output for each input; the work done for them; and the work reused."""
        distinct = list(dict.fromkeys(inputs))
        entries = await self._cache.get([[*self._identity, *each] for each in distinct])
        known = {each: entry for each, entry in zip(distinct, entries, strict=True) if entry}
        missing = [each for each in distinct if each not in known]
        computed = dict(zip(missing, (Entry(*o) for o in await self._batcher.run(missing, alone)), strict=True))
        await self._cache.put([([*self._identity, *each], e) for each, e in computed.items() if _is_sound(e.value)])
        usage, cached = (sum((entry.usage for entry in part.values()), Usage()) for part in (computed, known))
        entry_of = known | computed
        return [entry_of[each].value for each in inputs], usage, cached


def _is_sound(output: Any) -> bool:
    return not isinstance(output, Abstention) and bool(np.isfinite(output).all())
