"""Split conformal prediction: how badly a class fits a row, and the limit that gives a coverage."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, EdgeuqWarning


@dataclass(frozen=True, eq=False)
class Cover:
    """What makes a row's set or interval, at one coverage."""

    limits: Array | float  # on the nonconformity: one, or one for each class
    rule: str = "lac"
    keep_top: bool = False


def lac_scores(probabilities: Array) -> Array:
    return 1 - probabilities


def aps_scores(probabilities: Array) -> Array:
    """The total probability of the classes that are strictly more probable than each.

    APS adds a random share of the class's own probability. Leaving that out keeps the guarantee,
    makes a set depend on its row alone, and always admits the top class.
    """
    order = np.argsort(-probabilities, axis=1)
    descending = np.take_along_axis(probabilities, order, axis=1)
    above = np.zeros_like(descending)
    above[:, 1:] = descending.cumsum(axis=1)[:, :-1] * (descending[:, 1:] < descending[:, :-1])
    scores = np.empty_like(above)
    # A tied class was given 0, and takes the score of the first class of its tie.
    np.put_along_axis(scores, order, np.maximum.accumulate(above, axis=1), axis=1)
    return scores


# From probabilities to each class's nonconformity, both [rows, classes].
SET_RULES: dict[str, Callable[[Array], Array]] = {"lac": lac_scores, "aps": aps_scores}


def rows_needed(coverage: float) -> int:
    level = _as_written(coverage)
    return math.ceil(level / (1 - level))


def conformal_limit(scores: Array, coverage: float) -> float:
    """The `ceil((n + 1) * coverage)`-th smallest of n scores."""
    rank = math.ceil((len(scores) + 1) * _as_written(coverage))
    if rank > len(scores):
        raise EdgeuqError(
            f"Coverage {coverage} needs {rows_needed(coverage):,} calibration rows that set "
            f"thresholds, and there are {len(scores):,}. Calibrate on more rows, or ask for less."
        )
    return float(np.partition(scores, rank - 1)[rank - 1])


def class_limits(scores: Array, truth: Array, classes: int, coverage: float) -> Array:
    """A limit for each class, from its own rows. One with too few has none: it is in every set."""
    needed = rows_needed(coverage)
    counts = np.bincount(truth, minlength=classes)
    if counts.max() < needed:
        raise EdgeuqError(
            f"Coverage {coverage} per class needs {needed:,} rows of a class that set thresholds, "
            f"and the most is {counts.max():,}. Calibrate on more rows, or without --per-class."
        )
    limits = np.full(classes, np.inf)
    for label in np.flatnonzero(counts >= needed):
        limits[label] = conformal_limit(scores[truth == label], coverage)
    if scarce := np.count_nonzero(counts < needed):
        warnings.warn(
            f"{scarce:,} of {classes:,} classes have under the {needed:,} rows that coverage "
            f"{coverage} needs, so they are in every set. Calibrate on more rows of them.",
            EdgeuqWarning,
            stacklevel=2,
        )
    return limits


def _as_written(level: float) -> Fraction:
    """In floating point, 100 * 0.55 exceeds 55, and would round up to the wrong rank."""
    return Fraction(str(level))
