"""An interval for a rate from weighted draws, which holds however often one looks.

Against each candidate rate, one unit is spread over some fixed bets. If the candidate is true, the
wealth is fair, and ever reaches 20 with a chance of at most 5% (Ville 1939; Waudby-Smith and
Ramdas 2024). Fixed bets make the order of the labels irrelevant.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.evidence import RISK

_STAKES = 0.95 / 2.5 ** np.arange(6)  # as shares of the most that cannot ruin
_LOG_WEALTH = np.log(len(_STAKES) / (RISK / 2))  # summed over the bets, for each side
_HALVINGS, _MOST_TIMES = 30, 1000


class Draws(NamedTuple):
    """Those that bear on the rate."""

    hits: Array  # from 0 to 1
    weights: Array  # each as a share of the heaviest that a draw could have had
    heaviest_hit: Array  # likewise, the heaviest that could be a hit
    counts: Array | float = 1.0  # how many draws each stands for

    def interval(self) -> tuple[float, float]:
        return (
            _boundary(lambda rate: not self._is_above(rate), 0, 1)[0],
            _boundary(self._is_below, 0, 1)[1],
        )

    def times_to_settle(self, limit: float) -> float | None:
        """How many times these draws would put the limit outside the interval."""

        def settles(times: float) -> bool:
            more = self._replace(counts=times * self.counts)
            return more._is_above(limit) or more._is_below(limit)

        return _boundary(settles, 1, _MOST_TIMES)[1] if settles(_MOST_TIMES) else None

    def _is_below(self, rate: float) -> bool:
        return self._wins(self.weights / self.heaviest_hit * (rate - self.hits) / (1 - rate))

    def _is_above(self, rate: float) -> bool:
        return self._wins(self.weights * (self.hits - rate) / rate)

    def _wins(self, gains: Array) -> bool:
        wealth = (self.counts * np.log1p(_STAKES[:, None] * gains)).sum(axis=1)
        return bool(np.logaddexp.reduce(wealth) >= _LOG_WEALTH)


def _boundary(is_past: Callable[[float], bool], low: float, high: float) -> tuple[float, float]:
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(middle) else (middle, high)
    return low, high
