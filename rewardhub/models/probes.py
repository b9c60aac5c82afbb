"""The inputs on which a model's fast paths are checked."""

import random
from typing import Any

from rewardhub.models.packing import Segment, TokenPath


def ordinary_ids(model: Any, count: int, seed: int = 0) -> Segment:
    """Return random ids from the middle of the vocabulary.

    Those at either end are special or were never trained. On a run of them a real model's outputs swing by tens of
    percent with bfloat16's rounding alone, and a sound fast path would fail its check.
    """
    size = model.config.get_text_config().vocab_size
    return tuple(random.Random(seed).choices(range(size // 8, size // 2 + 1), k=count))


def short_paths(model: Any) -> list[TokenPath]:
    """Return two responses to one prompt, and one to another."""
    ids = ordinary_ids(model, 17)
    return [(ids[:5], ids[5:8]), (ids[:5], ids[8:12]), (ids[12:14], ids[14:])]


def long_paths(model: Any) -> list[TokenPath]:
    """Return about 2,000 tokens to compile on, since the compiler tunes its kernels to the first size that it sees."""
    return [(ordinary_ids(model, 5), ordinary_ids(model, length, seed=length)) for length in range(45, 80)]
