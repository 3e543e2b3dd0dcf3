"""The standard normal distribution's quantiles."""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from edgeuq.arrays import Array

_QUANTILE = NormalDist().inv_cdf


def normal_scores(levels: Iterable[float]) -> Array:
    return np.array([_QUANTILE(level) for level in levels])


def normal_strata(count: int) -> Array:
    """The middles of equally likely slices, scaled so that their variance is exactly 1."""
    middles = normal_scores((np.arange(count) + 0.5) / count)
    return np.asarray(middles / (middles.std() or 1.0))
