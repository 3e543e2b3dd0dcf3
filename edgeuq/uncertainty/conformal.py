"""Split conformal prediction: the limit on a nonconformity that gives a coverage."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError


@dataclass(frozen=True, eq=False)
class Cover:
    """What makes a row's set or interval, at one coverage."""

    limits: Array | float  # on the nonconformity: one, or one for each class
    rule: str = "lac"
    keep_top: bool = False


def rows_for_coverage(coverage: float) -> int:
    level = _as_written(coverage)
    return math.ceil(level / (1 - level))


def conformal_limit(scores: Array, coverage: float) -> float:
    """The `ceil((n + 1) * coverage)`-th smallest of n scores."""
    rank = math.ceil((len(scores) + 1) * _as_written(coverage))
    if rank > len(scores):
        raise OptionError(
            f"Coverage {coverage} needs {rows_for_coverage(coverage):,} calibration rows that set "
            f"thresholds, and there are {len(scores):,}. Calibrate on more rows, or ask for less."
        )
    return float(np.partition(scores, rank - 1)[rank - 1])


def _as_written(level: float) -> Fraction:
    """In floating point, 100 * 0.55 exceeds 55, and would round up to the wrong rank."""
    return Fraction(str(level))
