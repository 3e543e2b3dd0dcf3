"""The loosest threshold on a measure whose accepted rows have few enough errors.

This is split fixed-sequence testing (Angelopoulos et al. 2021, "Learn then Test"). One set of
rows lays out the thresholds and another tests them, so each test is exact, and stopping at the
first failure needs no correction for their number.
"""

import math
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError

CONFIDENCE = 0.9
_STEPS = 50


class RankedMistakes(NamedTuple):
    uncertainty: Array  # [rows]
    mistakes: Array  # [rows], bool

    def accepted(self, thresholds: Array) -> tuple[Array, Array]:
        """How many rows lie at or under each threshold, and how many of those are wrong."""
        rows, wrong = np.sort(self.uncertainty), np.sort(self.uncertainty[self.mistakes])
        return rows.searchsorted(thresholds, "right"), wrong.searchsorted(thresholds, "right")


def deferral_threshold(
    planning: RankedMistakes, testing: RankedMistakes, max_error: float
) -> float:
    """Rows whose uncertainty is above this are deferred. The two sets must share no row."""
    needed = math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_error))
    if len(testing.mistakes) < needed:
        raise OptionError(
            f"An error of at most {max_error} needs {needed:,} calibration rows that set "
            f"thresholds, and there are {len(testing.mistakes):,}. Calibrate on more rows, or "
            "allow more error."
        )
    thresholds = _strict_to_loose(planning, max_error)
    passed = None
    for threshold, rows, wrong in zip(thresholds, *testing.accepted(thresholds), strict=True):
        if binomial_cdf(int(wrong), int(rows), max_error) > 1 - CONFIDENCE:
            break
        passed = float(threshold)
    if passed is None:
        raise OptionError(
            f"The calibration rows cannot show an error of at most {max_error}, even among the "
            "more certain of them. Calibrate on more rows, or allow more error."
        )
    return passed


def binomial_cdf(successes: int, trials: int, rate: float) -> float:
    """The chance of at most that many successes."""
    counts = np.arange(1, successes + 1)
    log_ratios = np.log((trials - counts + 1) / counts * (rate / (1 - rate)))
    log_terms = trials * math.log1p(-rate) + np.append(0, log_ratios.cumsum())
    return float(np.exp(log_terms).sum())


def _strict_to_loose(planning: RankedMistakes, max_error: float) -> Array:
    """The thresholds to test, from the one that is most likely to pass.

    Starting at the fewest rows that could pass would let one confident mistake end the sequence.
    """
    shares = np.arange(1, _STEPS) / _STEPS
    ascending = np.sort(planning.uncertainty)
    steps = ascending[(shares * len(ascending)).astype(int)] if len(ascending) else ascending
    thresholds = np.unique(np.append(steps, np.inf))
    rows, wrong = planning.accepted(thresholds)
    error = (wrong + 1) / (rows + 2)
    margin_in_standard_errors = (max_error - error) * np.sqrt(rows / (error * (1 - error)))
    return thresholds[margin_in_standard_errors.argmax() :]
