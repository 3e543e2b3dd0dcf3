"""What a number of rows can show, how to say so in a refusal, and setting rows aside."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.keyed import shuffled

CONFIDENCE = 0.9
MIN_ROWS_TO_TUNE = 40  # with fewer in a calibration file, all of them set thresholds

_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)


def binomial_cdf(successes: int, trials: int, rate: float) -> float:
    """The chance of at most that many successes."""
    counts = np.arange(1, successes + 1)
    log_ratios = np.log((trials - counts + 1) / counts * (rate / (1 - rate)))
    log_terms = trials * math.log1p(-rate) + np.append(0, log_ratios.cumsum())
    return float(np.exp(log_terms).sum())


def shows_rate(events: int, rows: int, limit: float) -> bool:
    """Whether so few events show, with the confidence, that their rate is within the limit."""
    return binomial_cdf(events, rows, limit) <= 1 - CONFIDENCE


def rows_for_rate(limit: float) -> int:
    """How many rows show that limit if none of them has the event."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-limit))


def least_rate(rows: int) -> float | None:
    """The lowest limit that so many rows can show, to two digits."""
    return rounded_up(1 - (1 - CONFIDENCE) ** (1 / rows) + 1e-12) if rows else None


def highest_quantile(rows: int) -> float:
    """The highest level that so many rows resolve, to two digits of its distance from 1."""
    return float(1 - _TWO_DIGITS_UP.divide(1, rows + 1))


def rounded_up(number: float) -> float:
    """To two digits, as one would type it."""
    return float(_TWO_DIGITS_UP.create_decimal(repr(float(number))))


def limits_above(limit: float) -> Iterator[float]:
    """Those of two digits, in ascending order."""
    while (limit := rounded_up(limit * (1 + 1e-9))) < 1:
        yield limit


def file_rows(threshold_rows: int) -> int:
    """How long a calibration file must be to have so many threshold rows."""
    # A short file does not give half away, but one that is a little longer does.
    return threshold_rows if 2 * threshold_rows <= MIN_ROWS_TO_TUNE else 2 * threshold_rows - 1


@dataclass(frozen=True)
class HoldOut:
    name: str  # fixes the shuffle, so that different fits set different rows aside
    share: float
    fewest: int = 0
    most: int = sys.maxsize

    def split(self, count: int) -> tuple[Array, Array]:
        """The positions of the rows that stay, and of those that are held out."""
        order = shuffled(count, self.name)
        held = max(min(int(self.share * count), self.most), self.fewest)
        return order[held:], order[:held]
