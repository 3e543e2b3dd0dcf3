"""How well a measure ranks rows: errors, or novel inputs, should come out least certain.

Row order never breaks a tie. Where a cut falls among equal values, each of those rows is kept
by the same fraction, which is the expectation over every order that the file could have had.
"""

import math

import numpy as np

from edgeuq.arrays import Array


def tie_levels(uncertainty: Array) -> Array:
    """Each row's place among the distinct values, from 0 for the most certain."""
    return np.unique(uncertainty, return_inverse=True)[1]


def auroc(uncertainty: Array, flagged: Array) -> float:
    """The chance that a flagged row is less certain than another; NaN without both kinds."""
    return auroc_of_levels(tie_levels(uncertainty), flagged)


def auroc_of_levels(levels: Array, flagged: Array) -> float:
    """The same from `tie_levels`, which a resample of the rows can reuse without sorting."""
    positives, negatives = _tally(levels, flagged)
    pairs = positives.sum() * negatives.sum()
    wins = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
    return float(wins / pairs) if pairs else math.nan


def fpr_at_95_tpr(uncertainty: Array, flagged: Array) -> float:
    """The share of other rows caught by the highest threshold that catches 95% of the flagged."""
    if flagged.all() or not flagged.any():
        return math.nan
    descending = np.sort(uncertainty[flagged])[::-1]
    threshold = descending[-(-95 * len(descending) // 100) - 1]
    return float(np.mean(uncertainty[~flagged] >= threshold))


def risk_coverage(uncertainty: Array, wrong: Array) -> Array:
    """[rows]: the error rate among the 1, 2, ... most certain rows."""
    errors, others = _tally(tie_levels(uncertainty), wrong)
    kept = np.arange(1, len(wrong) + 1)
    corners = np.cumsum(np.r_[0, errors + others]), np.cumsum(np.r_[0, errors])
    risks: Array = np.interp(kept, *corners) / kept
    return risks


def area_under_risk_coverage(uncertainty: Array, wrong: Array) -> float:
    return float(risk_coverage(uncertainty, wrong).mean())


def holdout_weights(uncertainty: Array, percent: int) -> Array:
    """How much of each row stays when that share of the rows, rounded down, is held out.

    Pass the result as `weights` to `accuracy` or `macro_f1`.
    """
    kept = len(uncertainty) - len(uncertainty) * percent // 100
    last = np.partition(uncertainty, kept - 1)[kept - 1]
    inside, tied = uncertainty < last, uncertainty == last
    weights: Array = inside + tied * ((kept - inside.sum()) / tied.sum())
    return weights


def _tally(levels: Array, flagged: Array) -> tuple[Array, Array]:
    """The flagged rows and the other rows at each level."""
    positives = np.bincount(levels, flagged)
    return positives, np.bincount(levels) - positives
