"""A value's rank among stored reference values, as a share from 0 to 1."""

import numpy as np

from edgeuq.arrays import Array

_QUANTILES = 200
_TAIL_DOUBLINGS = 2.0 ** np.arange(-4, 17)


def rank_table(reference: Array) -> Array:
    """[2, knots]: ascending values, and the share of the reference that lies below each.

    Beyond the largest value the share still rises toward 1, so that far rows do not tie.
    """
    count = len(reference)
    shares = np.linspace(1, count, min(count, _QUANTILES)) / (count + 1)
    values, tie = np.unique(np.quantile(reference, shares, method="weibull"), return_inverse=True)
    shares = np.bincount(tie, shares) / np.bincount(tie)
    spread = values[-1] - values[0] or 1.0
    tail = values[-1] + spread * _TAIL_DOUBLINGS, 1 - (1 - shares[-1]) / (1 + _TAIL_DOUBLINGS)
    return np.hstack([(values, shares), tail])


def rank(values: Array, table: Array) -> Array:
    """Interpolated, so that a rounding error in a value cannot move its rank by a whole step."""
    return np.asarray(np.interp(values, table[0], table[1]))


def is_rank_table(table: Array) -> bool:
    shaped = table.ndim == 2 and len(table) == 2 and table.size > 0
    return shaped and bool((np.diff(table) >= 0).all())
