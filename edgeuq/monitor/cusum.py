"""The sequential test: a Bernoulli CUSUM (Page 1954) for each event, at several odds ratios.

A sum is the log of how much likelier its rows are at the raised odds than at the event's bound,
since it last stood at 0. While the event's true rate is within that bound, a row adds to the sum's
exponential at most `rise` on average: the raised rate less the bound. So it takes at least N rows
on average to reach `1 + rise * N`. That also holds of a hit between 0 and 1, by convexity, and
so of rows that each count as a share of one.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array

# From a quarter more, which takes thousands of rows, to a change that a handful show.
ODDS_RATIOS = np.array([1.25, 2, 4, 10, 50])
_LOG_RATIOS = np.log(ODDS_RATIOS)
# After a crossing, the rest of a window is summed again.
_WINDOW_ROWS, _WINDOW_VALUES = 256, 2**17
_HALVINGS = 40


class Crossing(NamedTuple):
    row: int
    since: int  # the row after the one at which its sum last stood at 0
    event: int
    hits: float  # since then
    trials: int


@dataclass(frozen=True, eq=False)
class Sums:
    """Each is [events, odds ratios]."""

    levels: Array
    zero_rows: Array  # where each last stood at 0
    trials: Array  # how many rows it has counted since
    hits: Array  # among those

    @classmethod
    def starting(cls, events: int, after_row: int = 0) -> "Sums":
        zeros = np.zeros((events, len(ODDS_RATIOS)), np.int64)
        return cls(zeros.astype(float), zeros + after_row, zeros, zeros.astype(float))

    def advanced(
        self, rows: Array, hits: Array, weights: Array, bounds: Array, thresholds: Array
    ) -> tuple["Sums", list[Crossing]]:
        """`hits` is [rows, events], with NaN where a row says nothing of an event.

        After a crossing, all of these sums start again.
        """
        tolls = tolls_of(bounds)
        window = int(np.clip(_WINDOW_VALUES // tolls.size, 8, _WINDOW_ROWS))
        sums, crossings, start = self, [], 0
        while start < len(rows):
            part = slice(start, start + window)
            sums, taken = sums._up_to(thresholds, rows[part], hits[part], weights[part], tolls)
            start += taken
            if (sums.levels >= thresholds).any():
                crossings.append(sums._crossing(int(rows[start - 1]), thresholds))
                sums = Sums.starting(len(bounds), crossings[-1].row)
        return sums, crossings

    def _up_to(
        self, limits: Array, rows: Array, hits: Array, weights: Array, tolls: Array
    ) -> tuple["Sums", int]:
        """As they stand at the first row where one reaches its limit, and the rows taken."""
        counts, hits = ~np.isnan(hits)[:, :, None], np.nan_to_num(hits)[:, :, None]
        steps = counts * weights[:, None, None] * (hits * _LOG_RATIOS - tolls)
        totals = self.levels + steps.cumsum(axis=0)
        # Flooring a sum at 0 on every row is the same as taking off its lowest point so far.
        levels = totals - np.minimum.accumulate(np.minimum(totals, 0), axis=0)
        is_over = (levels >= limits).any(axis=(1, 2))
        last = int(is_over.argmax()) if is_over.any() else len(rows) - 1
        is_zero = levels[last::-1] <= 0
        has_zero, at_zero = is_zero.any(axis=0), last - is_zero.argmax(axis=0)

        def since_zero(new: Array, earlier: Array) -> Array:
            total = new.cumsum(axis=0)
            before = np.where(has_zero, np.take_along_axis(total, at_zero[None], 0)[0], -earlier)
            return np.asarray(total[last] - before)

        zero_rows = np.where(has_zero, rows[at_zero], self.zero_rows)
        counted = since_zero(counts, self.trials), since_zero(hits, self.hits)
        return Sums(levels[last], zero_rows, *counted), last + 1

    def _crossing(self, row: int, thresholds: Array) -> Crossing:
        event, _ = at = divmod(int((self.levels - thresholds).argmax()), len(ODDS_RATIOS))
        since, trials = int(self.zero_rows[at]) + 1, int(self.trials[at])
        return Crossing(row, since, event, round(float(self.hits[at]), 6), trials)


def tolls_of(bounds: Array) -> Array:
    """What each trial takes off a sum."""
    return np.asarray(np.log1p(bounds[:, None] * (ODDS_RATIOS - 1)))


def hits_behind(levels: Array, trials: Array, bounds: Array) -> Array:
    """Of sums in which every row counted fully."""
    return np.asarray((levels + trials * tolls_of(bounds)) / _LOG_RATIOS)


def thresholds_for(bounds: Array, rows_between_false_alarms: float) -> Array:
    """[events, odds ratios]. Each sum gets an equal share of the false alarms."""
    rates = bounds[:, None]
    rises = rates * ODDS_RATIOS / (1 + rates * (ODDS_RATIOS - 1)) - rates
    # From 2, not 1: at a bound of 1 nothing can rise, and a sum of 0 must raise no alarm.
    return np.asarray(np.log(2 + rises * rises.size * float(rows_between_false_alarms)))


def highest_rates(counts: Array, rows: int, risk: float) -> Array:
    """Clopper and Pearson's upper bounds: a true rate lies above its own with that chance."""
    distinct, places = np.unique(counts.astype(np.int64), return_inverse=True)
    # The terms of the binomial tail further than this below a count add nothing.
    below = distinct[:, None] - np.arange(min(distinct.max(), 5 * math.isqrt(rows) + 20) + 1)
    steps = np.arange(1, rows + 1)
    log_ways = np.append(0, np.log((rows - steps + 1) / steps).cumsum())
    log_ways = np.where(below >= 0, log_ways[below.clip(0)], -np.inf)
    low, high = distinct / rows, np.ones(len(distinct))
    for _ in range(_HALVINGS):
        rate = np.minimum((low + high) / 2, 1 - 1e-15)[:, None]
        tails = np.exp(log_ways + below * np.log(rate) + (rows - below) * np.log1p(-rate))
        is_possible = tails.sum(axis=1) > risk
        low, high = np.where(is_possible, rate[:, 0], low), np.where(is_possible, high, rate[:, 0])
    return np.asarray(np.where(distinct == rows, 1.0, high)[places])
