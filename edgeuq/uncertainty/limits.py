"""One decision a row from the three limits, and the thresholds that keep them.

The threshold on uncertainty is the loosest whose accepted rows have few enough errors, by split
fixed-sequence testing (Angelopoulos et al. 2021, "Learn then Test"). The floor on a label's
probability is an order statistic of the rows that truly have it (Tong, Feng and Li 2018).
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.errors import OptionError
from edgeuq.spelling import option, option_for_label
from edgeuq.uncertainty.evidence import CONFIDENCE as CONFIDENCE
from edgeuq.uncertainty.evidence import binomial_cdf as binomial_cdf
from edgeuq.uncertainty.evidence import (
    file_rows,
    least_rate,
    limits_above,
    rounded_up,
    rows_for_rate,
    shows_rate,
)
from edgeuq.uncertainty.summary import PREDICTED, Summary

REASONS = (None, "novel", "may-miss", "uncertain")  # a row has the first that applies
_STEPS = 50
_STANDARD_ERRORS = 2.1  # an error this far under its limit is shown by four files in five

_KEPT_LABELS = 16
# Many rows can lie exactly on a floor, as a tree's do. Rounding must not drop them below it.
_FLOOR_MARGIN = 1e-4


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


@dataclass(frozen=True, kw_only=True, eq=False)
class Chances:
    """What a calibration's rows gave the labels that they passed over, tuning rows first."""

    calibration_file: str  # that it belongs to
    of_truth: Array  # [threshold rows, longest list], laid out as the calibration's `truth`
    labels: Array  # [rows, at most 16]: the likeliest
    of_labels: Array  # of the same shape

    def __post_init__(self) -> None:
        (_, width), (_, _) = self.labels.shape, self.of_truth.shape
        if not width or self.of_labels.shape != self.labels.shape:
            raise ValueError("its arrays differ in length")

    def deferred(self, floors: Mapping[int, float], mistakes: Array) -> Array:
        """Which rows reach a floor: bool [rows].

        Where a label that was not kept might, a right row counts as deferred and a wrong one as
        accepted, which can only overstate the error among the accepted.
        """
        deferred, least_kept = np.zeros(len(mistakes), bool), self.of_labels.min(axis=1)
        for label, floor in floors.items():
            is_label = self.labels == label
            deferred |= (is_label & (self.of_labels >= floor)).any(axis=1)
            deferred |= ~is_label.any(axis=1) & (least_kept >= floor) & ~mistakes
        return deferred


def likeliest(passed_over: Array) -> tuple[Array, Array]:
    """The labels that `Chances` keeps of each row, and their values."""
    count = min(_KEPT_LABELS, passed_over.shape[1])
    labels = np.argpartition(passed_over, -count, axis=1)[:, -count:].astype(np.int32)
    return labels, np.take_along_axis(passed_over, labels, axis=1)


def miss_floor(chances: Array, limit: float) -> float | None:
    """Rows that pass the label over with at least this probability are deferred.

    `chances` is `passed_over` of the label, for the threshold rows that truly have it. None where
    they are too few.
    """
    rows = len(chances)
    allowed = bisect.bisect(range(rows), False, key=lambda n: not shows_rate(n, rows, limit)) - 1
    if allowed < 0:
        return None
    missed = np.sort(chances[chances != PREDICTED])
    return float(missed[allowed] * (1 - _FLOOR_MARGIN)) if allowed < len(missed) else np.inf


def too_few_rows(label: str, limit: float, rows: int, threshold_rows: int) -> OptionError:
    needed = rows_for_rate(limit)
    cause = (
        f"{option_for_label('--max-miss', label, limit)} needs {needed:,} calibration rows that "
        f"set thresholds and truly are {label}, and there are {rows:,}."
    )
    takes = f"It would take about {2 * needed:,} such rows in the file"
    if (least := least_rate(rows)) is None:
        return OptionError(f"{cause} {takes}. Calibrate on those, or drop {option('--max-miss')}.")
    return OptionError(
        f"{cause} The nearest that they support is {option_for_label('--max-miss', label, least)}. "
        f"{takes}, or {int(rounded_up(2 * needed * threshold_rows / rows)):,} rows at their "
        "present share. Calibrate on more rows, or allow more misses."
    )
