"""How well a source's step advantages agree with the steps' true values."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rewardhub.audit.figures import Fidelity
from rewardhub.audit.values import StepValues
from rewardhub.credit.base import Floats
from rewardhub.stats.bootstrap import Estimate, Observation, resampled_means, summarise

_NO_VARIANCE = 1e-12

Pairs = Sequence[tuple[Floats, Floats]]  # for each rollout of a problem, two values a step


def fidelity(values: Sequence[Sequence[StepValues]], advantages: Sequence[Sequence[Floats]], seed: int) -> Fidelity:
    def against(truth: Callable[[StepValues], Floats]) -> Estimate | None:
        groups = (zip(*group, strict=True) for group in zip(values, advantages, strict=True))
        return correlation([[(steps.step_means(tokens), truth(steps)) for steps, tokens in g] for g in groups], seed)

    return Fidelity(value_change=against(StepValues.changes), value=against(StepValues.gains))


def ceiling(values: Sequence[Sequence[StepValues]]) -> float | None:
    """What a perfect source would reach against estimates this noisy: Spearman and Brown's rule, on two halves."""
    halves = [[(steps.changes(slice(0, None, 2)), steps.changes(slice(1, None, 2))) for steps in g] for g in values]
    agreement = correlation(halves, seed=0)
    return math.sqrt(2 * agreement.value / (1 + agreement.value)) if agreement and agreement.value > 0 else None


def correlation(problems: Sequence[Pairs], seed: int) -> Estimate | None:
    """Pearson's, over all steps, with an interval from resampling problems. None if either side is constant."""
    means, counts = resampled_means([list(_moments(pairs)) for pairs in problems], seed)
    if not means:
        return None
    x_variance, y_variance = means["xx"] - means["x"] ** 2, means["yy"] - means["y"] ** 2
    varies = np.minimum(x_variance, y_variance) > _NO_VARIANCE
    if not varies[0]:
        return None
    spread = np.sqrt(np.where(varies, x_variance * y_variance, np.inf))  # a constant resample counts as 0
    return summarise((means["xy"] - means["x"] * means["y"]) / spread, counts["x"])


def _moments(pairs: Pairs) -> Iterator[Observation]:
    for xs, ys in pairs:
        for x, y in zip(xs, ys, strict=True):
            if not math.isnan(x + y):
                yield from {"x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}.items()
