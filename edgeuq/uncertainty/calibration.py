"""A stored calibration, and the thresholds that it gives for any level."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.deferral import RankedMistakes, deferral_threshold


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

    def __post_init__(self) -> None:
        (rows,), threshold_rows = self.mistakes.shape, len(self.nonconformity)
        lengths_agree = self.truth.shape == self.nonconformity.shape and threshold_rows <= rows
        if not lengths_agree or any(values.shape != (rows,) for values in self.measures.values()):
            raise ValueError("its arrays differ in length")
        if self.mistakes.dtype != np.bool:
            raise ValueError("its mistakes are not true or false")

    def deferral_threshold(self, measure: str, max_error: float) -> float:
        values, tuning = self.measures[measure], len(self.mistakes) - len(self.truth)
        return deferral_threshold(
            RankedMistakes(values[:tuning], self.mistakes[:tuning]),
            RankedMistakes(values[tuning:], self.mistakes[tuning:]),
            max_error,
        )
