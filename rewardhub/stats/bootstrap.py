"""Percentile intervals from resampling problems, since rollouts of one problem are not independent."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Observation = tuple[str, float]  # a measure, and one more value to average into it

RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # of the 95% interval
    high: float
    count: int  # the groups or rollouts behind it


def estimate(problems: Sequence[Iterable[Observation]], seed: int) -> dict[str, Estimate]:
    """The mean of each measure, and ProcessBench's F1 where both of its parts are there."""
    means, counts = resampled_means(problems, seed)
    estimates = {name: summarise(means[name], counts[name]) for name in means}
    if "clean_accuracy" in means and "mistake_accuracy" in means:
        clean, mistake = means["clean_accuracy"], means["mistake_accuracy"]
        harmonic_mean = 2 * clean * mistake / np.where(clean + mistake == 0, 1, clean + mistake)
        estimates["processbench_f1"] = summarise(harmonic_mean, counts["clean_accuracy"] + counts["mistake_accuracy"])
    return estimates


def resampled_means(
    problems: Sequence[Iterable[Observation]], seed: int
) -> tuple[dict[str, NDArray[np.float64]], dict[str, float]]:
    """Each measure's mean in the sample itself and then in each resample, and its number of observations."""
    observed = [(row, name, value) for row, observations in enumerate(problems) for name, value in observations]
    column = {name: index for index, name in enumerate(dict.fromkeys(name for _, name, _ in observed))}
    sums, counts = np.zeros((2, len(problems), len(column)))
    for row, name, value in observed:
        sums[row, column[name]] += value
        counts[row, column[name]] += 1

    rng, size = np.random.default_rng(seed), len(problems)
    means = np.empty((1 + RESAMPLES, len(column)))
    with np.errstate(invalid="ignore"):  # a resample may miss a rare measure
        means[0] = sums.sum(0) / counts.sum(0)
        for row in range(1, len(means)):
            weights = np.bincount(rng.integers(size, size=size), minlength=size)
            means[row] = weights @ sums / (weights @ counts)
    return dict(zip(column, means.T, strict=True)), dict(zip(column, counts.sum(0), strict=True))


def summarise(means: NDArray[np.float64], count: float) -> Estimate:
    low, high = np.nanpercentile(means[1:], [2.5, 97.5])
    return Estimate(float(means[0]), float(low), float(high), int(count))
