"""A limit on the share of a label's rows that are accepted without it.

This is Neyman-Pearson classification (Tong, Feng and Li 2018): the floor on the label's
probability is an order statistic of the rows that truly have it.
"""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option, option_for_label
from edgeuq.uncertainty.summary import PREDICTED
from edgeuq.uncertainty.support import least_rate, rounded_up, rows_for_rate, shows_rate

_KEPT_LABELS = 16
# Many rows can lie exactly on a floor, as a tree's do. Rounding must not drop them below it.
_FLOOR_MARGIN = 1e-4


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
