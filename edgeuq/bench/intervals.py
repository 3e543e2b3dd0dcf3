"""95% intervals."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.results import Estimate
from edgeuq.uncertainty.evidence import Groups, effective_rows

LEVEL = 0.95
_Z = NormalDist().inv_cdf((1 + LEVEL) / 2)
_MOST_RESAMPLES, _FEWEST_RESAMPLES = 1000, 200
_RESAMPLED_ROWS = 4_000_000  # a large file has narrow intervals, and needs fewer resamples


@dataclass(frozen=True)
class Resampled:
    """A statistic of the rows, and of each bootstrap resample of them."""

    value: float
    replicates: Array

    def estimate(self) -> Estimate:
        """The percentile interval, widened where it would leave out the value itself."""
        defined = np.append(self.replicates[~np.isnan(self.replicates)], self.value)
        low, high = np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()
        return Estimate(self.value, min(low, self.value), max(high, self.value))


def bootstrap(
    statistics: Callable[[Array], dict[str, float]], *sizes: int, groups: Groups = None
) -> dict[str, Resampled]:
    """Resample each of some consecutive sets of rows. `statistics` takes the rows' positions.

    `groups` are the first set's, which are drawn whole. Equal sizes and groups always get the same
    resamples, so any two results are paired. A statistic that is NaN on the rows is left out.
    """
    random, starts = np.random.default_rng(0), np.cumsum([0, *sizes]).tolist()
    own = None if groups is None else np.unique(groups, return_inverse=True)[1]

    def drawn(start: int, end: int) -> Array:
        if start or own is None:
            return random.integers(start, end, end - start)
        count = int(own.max()) + 1
        times = np.bincount(random.integers(count, size=count), minlength=count)
        return np.repeat(np.arange(end), times[own])

    count = np.clip(_RESAMPLED_ROWS // sum(sizes), _FEWEST_RESAMPLES, _MOST_RESAMPLES)
    replicates = [
        statistics(np.concatenate([drawn(*ends) for ends in pairwise(starts)]))
        for _ in range(count)
    ]
    return {
        name: Resampled(float(value), np.array([each[name] for each in replicates]))
        for name, value in statistics(np.arange(sum(sizes))).items()
        if not math.isnan(value)
    }


def share(happened: Array, groups: Groups = None) -> Estimate:
    """Wilson's interval, which unlike a bootstrap keeps its width at a share of 0 or 1."""
    value, weight = float(happened.mean()), _Z**2 / effective_rows(happened, groups)
    centre = (value + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * value * (1 - value) + weight**2 / 4) / (1 + weight)
    return Estimate(value, max(min(centre - radius, value), 0), min(max(centre + radius, value), 1))


def paired(before: Array, after: Array, groups: Groups = None) -> Estimate:
    """The mean change. Shares get half a row that changed each way (Agresti and Min 2005)."""
    change = after.astype(float) - before
    squares = change.var() * len(change) + (before.dtype == bool)
    radius = _Z * math.sqrt(squares / len(change) / effective_rows(change, groups))
    return Estimate(mean := float(change.mean()), mean - radius, mean + radius)


def median(values: Array) -> Estimate:
    """The interval between two order statistics, which assumes nothing about the distribution."""
    ordered = np.sort(values)
    outside = max(math.floor((len(values) - _Z * math.sqrt(len(values)) - 1) / 2), 0)
    return Estimate(float(np.median(values)), float(ordered[outside]), float(ordered[-1 - outside]))


def calibration_error(bin_of_row: Array, gaps: Array, groups: Groups = None) -> Estimate:
    """ECE, give or take the summed error of its bins, which bounds its own error.

    Noise only ever adds to ECE, so a percentile interval would miss a calibrated model's 0.
    """
    bins = int(bin_of_row.max()) + 1
    observed = np.bincount(bin_of_row, gaps) / len(gaps)

    def error(rows: Array) -> dict[str, float]:
        resampled = np.bincount(bin_of_row[rows], gaps[rows], bins) / len(rows)
        return {"error": np.abs(resampled - observed).sum()}

    return within_noise(float(np.abs(observed).sum()), error, len(gaps), groups)


def within_noise(
    value: float, error: Callable[[Array], dict[str, float]], rows: int, groups: Groups = None
) -> Estimate:
    """A share, give or take the `error` that a resample of the rows seldom exceeds."""
    radius = float(np.quantile(bootstrap(error, rows, groups=groups)["error"].replicates, LEVEL))
    return Estimate(value, max(value - radius, 0.0), min(value + radius, 1.0))
