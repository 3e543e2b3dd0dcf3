"""Choosing novelty's share of `hybrid`, by how well each mix finds the mistakes."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.metrics import tally, tie_levels
from edgeuq.uncertainty.novelty import mixed

_NOVELTY_SHARES = (0.0, 0.1, 0.25, 0.5)
_FEWEST_OF_EACH = 10  # wrong rows and right ones, for a comparison of AUROCs to mean anything


def choose_novelty_share(doubt: Array, novelty: Array, mistakes: Array) -> float:
    """The least share that finds errors within a standard error of the best (DeLong's)."""
    if min(np.count_nonzero(mistakes), np.count_nonzero(~mistakes)) < _FEWEST_OF_EACH:
        return 0.0
    wins = {share: _wins(mixed(doubt, novelty, share), mistakes) for share in _NOVELTY_SHARES}
    best = max(wins.values(), key=lambda each: float(each[mistakes].mean()))

    def is_near_best(share: float) -> bool:
        behind = best - wins[share]
        variance = sum(behind[rows].var() / rows.sum() for rows in (mistakes, ~mistakes))
        return bool(behind[mistakes].mean() <= variance**0.5)

    return min(filter(is_near_best, _NOVELTY_SHARES))


def _wins(uncertainty: Array, mistakes: Array) -> Array:
    """The share of the other kind of row that each is ranked rightly against."""
    levels = tie_levels(uncertainty)
    counts = tally(levels, mistakes)
    right_below, wrong_below = (
        (each.cumsum() - each / 2) / each.sum() for each in (counts.others, counts.flagged)
    )
    return np.asarray(np.where(mistakes, right_below[levels], 1 - wrong_below[levels]))
