"""One decision a row from the three limits, and the threshold that keeps the limit on errors.

That threshold is the loosest whose accepted rows have few enough errors, by split fixed-sequence
testing (Angelopoulos et al. 2021, "Learn then Test"). One set of rows lays out the thresholds and
another tests them, so each test is exact, and stopping at the first failure needs no correction
for their number.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.uncertainty.lazy import cached_property
from edgeuq.uncertainty.summary import Summary
from edgeuq.uncertainty.support import CONFIDENCE as CONFIDENCE
from edgeuq.uncertainty.support import binomial_cdf as binomial_cdf
from edgeuq.uncertainty.support import (
    file_rows,
    limits_above,
    rounded_up,
    rows_for_rate,
    shows_rate,
)

REASONS = (None, "novel", "may-miss", "uncertain")  # a row has the first that applies
_STEPS = 50
_STANDARD_ERRORS = 2.1  # an error this far under its limit is shown by four files in five


@dataclass(frozen=True, kw_only=True, eq=False)
class Deferral:
    """The thresholds behind `defer`. A limit that was not asked for has none."""

    novel_above: float | None = None
    miss_floors: Mapping[int, float] = field(default_factory=dict)  # on `Summary.passed_over`
    miss_limits: Mapping[int, float] = field(default_factory=dict)  # as they were asked for
    uncertain_above: float | None = None

    @cached_property
    def reasons(self) -> tuple[int, ...]:
        """The places in `REASONS` of those that it can give."""
        asked = (self.novel_above, self.miss_floors or None, self.uncertain_above)
        return tuple(place for place, each in enumerate(asked, 1) if each is not None)

    @cached_property
    def _reason_by_bits(self) -> Array:
        """For each set of failed tests, with the first test as the highest bit."""
        names = [None, *(REASONS[place] for place in reversed(self.reasons))]
        return np.array([names[bits.bit_length()] for bits in range(2 ** len(self.reasons))], "O")

    def fields(
        self, summary: Summary, novelty: Array | None, uncertainty: Array | None
    ) -> dict[str, Array]:
        failed = []
        if novelty is not None and self.novel_above is not None:
            failed.append(novelty > self.novel_above)
        if self.miss_floors:
            labels, floors = self._floors
            failed.append(np.logical_or.reduce(summary.passed_over.take(labels, 1) >= floors, 1))
        if uncertainty is not None and self.uncertain_above is not None:
            failed.append(uncertainty > self.uncertain_above)
        defer, bits = failed[0], failed[0].view(np.uint8)
        for each in failed[1:]:
            defer, bits = defer | each, bits + bits + each
        return {"defer": defer, "defer_reason": self._reason_by_bits.take(bits)}

    @cached_property
    def _floors(self) -> tuple[Array, Array]:
        return np.array(list(self.miss_floors)), np.array(list(self.miss_floors.values()))


class RankedMistakes(NamedTuple):
    uncertainty: Array  # [rows]
    mistakes: Array  # [rows], bool

    def accepted(self, thresholds: Array) -> tuple[Array, Array]:
        """How many rows lie at or under each threshold, and how many of those are wrong."""
        rows, wrong = np.sort(self.uncertainty), np.sort(self.uncertainty[self.mistakes])
        return rows.searchsorted(thresholds, "right"), wrong.searchsorted(thresholds, "right")


class ErrorTests:
    """The candidate thresholds, tested for any limit. The two sets must share no row."""

    def __init__(self, planning: RankedMistakes, testing: RankedMistakes) -> None:
        shares = np.arange(1, _STEPS) / _STEPS
        ascending = np.sort(planning.uncertainty)
        steps = ascending[(shares * len(ascending)).astype(int)] if len(ascending) else ascending
        self._thresholds = np.unique(np.append(steps, np.inf))
        self._planned = planning.accepted(self._thresholds)
        self._tested = testing.accepted(self._thresholds)

    def threshold(self, max_error: float) -> float | None:
        """None where the rows cannot show that limit."""
        passed = None
        for at in range(self._likeliest_to_pass(max_error), len(self._thresholds)):
            if not shows_rate(int(self._tested[1][at]), int(self._tested[0][at]), max_error):
                break
            passed = float(self._thresholds[at])
        return passed

    def least_error(self, above: float = 1e-5) -> float | None:
        """The lowest limit of two digits, above that one, that the rows can show."""
        shown = (limit for limit in limits_above(above) if self.threshold(limit) is not None)
        return next(shown, None)

    def growth_needed(self, max_error: float) -> float | None:
        """About how many times the rows would show it; None if they suggest that none would."""
        rows, wrong = np.add(self._planned, self._tested)
        room = max_error - wrong / np.maximum(rows, 1)
        if not (is_within := (room > 0) & (rows > 0)).any():
            return None
        to_accept = max_error * (1 - max_error) * (_STANDARD_ERRORS / room[is_within]) ** 2
        return float((2 * to_accept / rows[is_within]).min())

    def _likeliest_to_pass(self, max_error: float) -> int:
        """Starting at the fewest rows that could pass would let one confident mistake end it."""
        rows, wrong = self._planned
        error = (wrong + 1) / (rows + 2)
        return int(((max_error - error) * np.sqrt(rows / (error * (1 - error)))).argmax())


def deferral_threshold(
    planning: RankedMistakes, testing: RankedMistakes, max_error: float, deferred_rows: int = 0
) -> float:
    """Rows whose uncertainty is above this are deferred.

    `deferred_rows` are those of the file that other limits defer, and neither set holds.
    """
    tests = ErrorTests(planning, testing)
    if (threshold := tests.threshold(max_error)) is not None:
        return threshold
    needed, count = rows_for_rate(max_error), len(testing.mistakes)
    total = len(planning.mistakes) + count + deferred_rows
    left = " and that the other limits accept" if deferred_rows else ""
    if count < needed:
        cause = (
            f"An error of at most {max_error} needs {needed:,} calibration rows that set "
            f"thresholds{left}, and there are {count:,}."
        )
    else:
        cause = (
            f"The calibration rows cannot show an error of at most {max_error}, even among the "
            f"more certain of them{left and ' that the other limits accept'}."
        )
    fewest = f"{max(file_rows(needed), total + 1):,}"
    if (growth := tests.growth_needed(max_error)) is None:
        rows = f"It would take at least {fewest} rows, but at the error of these no number would."
    else:
        likely = int(rounded_up(max(growth * total, 1.5 * total, 2 * needed)))
        rows = f"It would take at least {fewest} rows in the file, and probably {likely:,} or more."
    if (least := tests.least_error(max_error)) is None:
        raise OptionError(f"{cause} They support no limit on errors at all. {rows}")
    raise OptionError(
        f"{cause} The nearest that they support is {option('--max-error', least)}. {rows} "
        "Calibrate on more rows, or allow more error."
    )
