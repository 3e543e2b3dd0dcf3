"""What `calibrate` decides by comparing rows: the mix of `hybrid`, and whether to advise a bias."""

from collections.abc import Iterable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.metrics import tally, tie_levels
from edgeuq.uncertainty.novelty import mixed

_NOVELTY_SHARES = (0.0, 0.1, 0.25, 0.5)
_FEWEST_OF_EACH = 10  # wrong rows and right ones, for a comparison of AUROCs to mean anything
_LEAST_GAIN = 0.03  # of the NLL, to be worth changing predictions for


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


def miscounts_labels(probabilities: Iterable[Array], true_labels: Array) -> bool:
    """Whether the labels occur more or less often than the pieces' probabilities add up to.

    This is cheap, and spares most calibrations a fit of biases that would find nothing.
    """
    expected, variance = np.sum([(p.sum(0), (p * (1 - p)).sum(0)) for p in probabilities], axis=0)
    found = np.bincount(true_labels[true_labels >= 0], minlength=len(expected))
    chi_square = (np.square(found - expected) / (variance + 1)).sum()
    return bool(chi_square > len(found) + 3 * np.sqrt(2 * len(found)))


def is_clearly_lower(losses: Array, others: Array) -> bool:
    gains = others - losses
    return bool(
        gains.mean() > max(2 * gains.std() / len(gains) ** 0.5, _LEAST_GAIN * others.mean())
    )
