"""What some rows show about a rate, alone or in groups, and how to say so in a refusal."""

import math
from collections.abc import Iterator
from decimal import ROUND_CEILING, Context
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array

CONFIDENCE = 0.9
RISK = 1 - CONFIDENCE

Groups = Array | None  # a number from 0 for each row; None where every row stands alone

_TWO_DIGITS_UP = Context(prec=2, rounding=ROUND_CEILING)


class Tally(NamedTuple):
    """How often something happened in each group. Groups with the same counts are kept once."""

    rows: Array
    events: Array
    times: Array

    @classmethod
    def of(cls, happened: Array, groups: Groups = None) -> "Tally":
        if groups is None:
            return cls.of_rows(int(np.count_nonzero(happened)), len(happened))
        base = len(happened) + 1
        codes = np.bincount(groups) * base + np.bincount(groups, happened).astype(np.int64)
        codes, times = np.unique(codes[codes > 0], return_counts=True)
        return cls(*np.divmod(codes, base), times)

    @classmethod
    def of_rows(cls, events: int, rows: int) -> "Tally":
        return cls(np.ones(2, int), np.arange(2), np.array([rows - events, events]))

    @property
    def total_rows(self) -> int:
        return int(self.rows @ self.times)

    @property
    def total_events(self) -> int:
        return int(self.events @ self.times)

    @property
    def usual_size(self) -> float:
        """Of the group that a random row lies in."""
        return float(self.rows**2 @ self.times / self.total_rows) if self.total_rows else 1.0

    @property
    def even_groups(self) -> float:
        """How many groups of one size would be worth as much.

        If it happened in none of them, the `chance` is `1 - limit` to this power.
        """
        return self.total_rows / self.usual_size

    def chance(self, limit: float) -> float:
        """The p-value of a true rate above the limit; for lone rows, the exact binomial one.

        This is Gaffke's (2005) test. The groups get random weights, beside one more in which it
        happened to every row, which stands for a kind of group that the file lacks. The sums above
        and below the limit are each taken as the gamma variable of their mean and variance.
        """
        excess = np.append(self.events - limit * self.rows, (1 - limit) * self.usual_size)
        times = np.append(self.times, 1)
        above, below = excess.clip(0), (-excess).clip(0)
        if not below @ times:
            return 1.0
        up, down = (float(side**2 @ times / (side @ times)) for side in (above, below))
        return _beta_cdf(up / (up + down), float(below @ times) / down, float(above @ times) / up)

    def shows(self, limit: float, risk: float = RISK) -> bool:
        """Whether the rate is within the limit, with the confidence."""
        return self.chance(limit) <= risk


def _beta_cdf(x: float, a: float, b: float) -> float:
    """By its continued fraction (DLMF 8.17.22), since a device has no SciPy."""
    if x > (a + 1) / (a + b + 2):
        return 1 - _beta_cdf(1 - x, b, a)
    fraction, rising, falling = 1.0, 1.0, 0.0
    for step in range(1, 100_000):
        half = step // 2
        top = -(a + half) * (a + b + half) if step % 2 else half * (b - half)
        term = top * x / ((a + step - 1) * (a + step))
        rising, falling = 1 + term / rising or 1e-300, 1 / (1 + term * falling or 1e-300)
        fraction *= rising * falling
        if abs(rising * falling - 1) < 1e-13:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return math.exp(a * math.log(x) + b * math.log1p(-x) - log_beta) / (a * fraction)


def effective_rows(values: Array, groups: Groups) -> float:
    """How many independent rows would give the mean of these values as precisely.

    It is never above the rows, nor under the groups, which are all that equal values are worth.
    """
    if groups is None or not len(values):
        return float(len(values))
    sizes, offsets = np.bincount(groups), values - values.mean()
    count, fewest = np.count_nonzero(sizes), len(values) ** 2 / float(sizes @ sizes)
    if count < 2 or not offsets.any():
        return fewest
    between = np.square(np.bincount(groups, offsets)).sum() * count / (count - 1)
    within = offsets @ offsets * len(values) / (len(values) - 1)
    return float(np.clip(len(values) * within / max(between, 1e-300), fewest, len(values)))


def among(groups: Groups, rows: Array | slice) -> Groups:
    return None if groups is None else groups[rows]


def rows_for_rate(limit: float, risk: float = RISK) -> int:
    """How many rows, or groups of one size, show that limit if it happens in none of them."""
    return math.ceil(math.log(risk) / math.log1p(-limit))


def rate_to_pass(limit: float, rows: Array | float) -> Array:
    """About the highest rate in so many rows that shows that limit."""
    margin = NormalDist().inv_cdf(CONFIDENCE) * np.sqrt(limit * (1 - limit) / np.maximum(rows, 1))
    return np.asarray(limit - margin)


def least_rate(rows: int, risk: float = RISK) -> float | None:
    """The lowest limit that so many can show, to two digits."""
    return rounded_up(1 - risk ** (1 / rows) + 1e-12) if rows else None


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


def as_percent(level: float) -> str:
    """A level that a user types, which must not be rounded."""
    return f"{100 * level:g}%"
