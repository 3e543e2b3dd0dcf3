"""Conformal sets of classes: how badly a class fits a row, and a limit for each class."""

import warnings
from collections.abc import Callable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqWarning, OptionError
from edgeuq.spelling import option
from edgeuq.uncertainty.conformal import conformal_limit, rows_for_coverage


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


def class_limits(scores: Array, truth: Array, classes: int, coverage: float) -> Array:
    """A limit for each class, from its own rows. One with too few has none: it is in every set."""
    needed = rows_for_coverage(coverage)
    counts = np.bincount(truth, minlength=classes)
    if counts.max() < needed:
        raise OptionError(
            f"Coverage {coverage} per class needs {needed:,} rows of a class that set thresholds, "
            f"and the most is {counts.max():,}. Calibrate on more rows, or without "
            f"{option('--per-class')}."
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
