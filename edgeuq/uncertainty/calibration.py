"""A stored calibration, and the thresholds that it gives for any level."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.exits import ExitScales
from edgeuq.uncertainty.limits import RankedMistakes, deferral_threshold
from edgeuq.uncertainty.novelty import EVEN_MIX


class CalibrationOptions(NamedTuple):
    """Each field is the argument of `calibrate` with the same name."""

    calibrator: str = "auto"
    sets: str = "lac"
    per_class: bool = False


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """One method's fit; docs/calibration.md describes it.

    Its first rows tuned the calibrator. The rest, the threshold rows, took no part in that.
    """

    calibrator: Array  # as the head's output kind reads it; empty if there is none
    sets: str
    per_class: bool
    nonconformity: Array  # [threshold rows, ...]
    truth: Array  # of the same shape: what the task keeps of their labels
    mistakes: Array  # [rows], bool
    measures: dict[str, Array] = field(default_factory=dict)  # each [rows]
    novelty_file: str = ""  # the fit behind `novelty` and `hybrid`, if they are among the measures
    novelty_share: float = EVEN_MIX  # of `hybrid`, with that fit
    raw_information: bool = False  # whether mutual information escapes the calibrator
    biased: bool = False  # whether the calibrator has a bias for each label
    exit_scales: ExitScales | None = None

    def __post_init__(self) -> None:
        (rows,), threshold_rows = self.mistakes.shape, len(self.nonconformity)
        lengths_agree = self.truth.shape == self.nonconformity.shape and threshold_rows <= rows
        if not lengths_agree or any(values.shape != (rows,) for values in self.measures.values()):
            raise ValueError("its arrays differ in length")
        if self.mistakes.dtype != np.bool:
            raise ValueError("its mistakes are not true or false")
        if not 0 <= self.novelty_share <= 1:
            raise ValueError("its share of novelty is not from 0 to 1")

    def ranked(self, measure: str, kept: Array | None = None) -> list[RankedMistakes]:
        """The tuning rows and the threshold rows, or those of them that `kept` marks."""
        is_tuning = np.arange(len(self.mistakes)) < len(self.mistakes) - len(self.truth)
        halves = (half if kept is None else half & kept for half in (is_tuning, ~is_tuning))
        return [RankedMistakes(self.measures[measure][at], self.mistakes[at]) for at in halves]

    def deferral_threshold(
        self, measure: str, max_error: float, kept: Array | None = None
    ) -> float:
        """Other limits can raise the error among the accepted, so `kept` marks what they accept."""
        planning, testing = self.ranked(measure, kept)
        deferred = 0 if kept is None else int(np.count_nonzero(~kept))
        return deferral_threshold(planning, testing, max_error, deferred)
