"""How well a measure ranks rows, and whether confidence matches how often it is right.

Row order never breaks a tie. Where a cut falls among equal values, each of those rows is kept
by the same fraction, which is the expectation over every order that the file could have had.
"""

import math
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array

BINS = 15


@dataclass(frozen=True)
class Tally:
    """The flagged rows and the other rows at each level of uncertainty, most certain first."""

    flagged: Array
    others: Array

    def auroc(self) -> float:
        pairs = self.flagged.sum() * self.others.sum()
        wins = (self.flagged * (self.others.cumsum() - self.others / 2)).sum()
        return float(wins / pairs) if pairs else math.nan

    def risks(self) -> Array:
        corners = np.zeros((2, len(self.flagged) + 1))
        corners[:, 1:] = (self.flagged + self.others).cumsum(), self.flagged.cumsum()
        kept = np.arange(1, corners[0, -1] + 1)
        risks: Array = np.interp(kept, corners[0], corners[1]) / kept
        return risks


def tie_levels(uncertainty: Array) -> Array:
    """Each row's place among the distinct values. A resample can reuse it without sorting."""
    return np.unique(uncertainty, return_inverse=True)[1]


def tally(levels: Array, flagged: Array) -> Tally:
    counts = np.bincount(levels, flagged)
    return Tally(counts, np.bincount(levels) - counts)


def auroc(uncertainty: Array, flagged: Array) -> float:
    """The chance that a flagged row is less certain than another; NaN without both kinds."""
    return tally(tie_levels(uncertainty), flagged).auroc()


def fpr_at_95_tpr(uncertainty: Array, flagged: Array) -> float:
    """The share of other rows caught by the highest threshold that catches 95% of the flagged."""
    if flagged.all() or not flagged.any():
        return math.nan
    descending = np.sort(uncertainty[flagged])[::-1]
    threshold = descending[-(-95 * len(descending) // 100) - 1]
    return float(np.mean(uncertainty[~flagged] >= threshold))


def risk_coverage(uncertainty: Array, wrong: Array) -> Array:
    """[rows]: the error rate among the 1, 2, ... most certain rows."""
    return tally(tie_levels(uncertainty), wrong).risks()


def rows_kept(count: int, percent: int) -> int:
    return count - count * percent // 100


def holdout_weights(uncertainty: Array, percent: int) -> Array:
    """How much of each row stays when that share of the rows, rounded down, is held out.

    Pass the result as `weights` to `accuracy` or `macro_f1`.
    """
    kept = rows_kept(len(uncertainty), percent)
    last = np.partition(uncertainty, kept - 1)[kept - 1]
    inside, tied = uncertainty < last, uncertainty == last
    weights: Array = inside + tied * ((kept - inside.sum()) / tied.sum())
    return weights


def confidence_bins(confidence: Array, bins: int = BINS, equal_mass: bool = False) -> Array:
    """Each row's bin. Bins are closed on the right, so equal confidences always share one."""
    inner = np.arange(1, bins)
    if equal_mass:
        edges = np.sort(confidence)[-(-inner * len(confidence) // bins) - 1]
    else:
        edges = inner / bins
    return np.searchsorted(edges, confidence, side="left")


def binned_gap(bin_of_row: Array, gaps: Array) -> float:
    """ECE from each row's bin and its correctness less its confidence."""
    return float(np.abs(np.bincount(bin_of_row, gaps)).sum() / len(gaps))


def reliability(confidence: Array, correct: Array, bins: int = BINS) -> tuple[Array, Array, Array]:
    """The rows, the mean confidence and the accuracy of each equal-width bin that has rows."""
    bin_of_row = confidence_bins(confidence, bins)
    rows, claimed, right = (np.bincount(bin_of_row, w) for w in (None, confidence, correct))
    used = rows > 0
    return rows[used], claimed[used] / rows[used], right[used] / rows[used]
