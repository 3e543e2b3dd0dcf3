"""Conformal sets of classes: how badly a class fits a row."""

from collections.abc import Callable

import numpy as np

from edgeuq.arrays import Array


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
