"""A stored calibration, and the thresholds that it gives for any level."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.evidence import RISK, Groups, among
from edgeuq.uncertainty.exits import ExitScales
from edgeuq.uncertainty.limits import (
    ENOUGH_CUT_ROWS,
    ErrorTests,
    RankedMistakes,
    deferral_threshold,
)
from edgeuq.uncertainty.novelty import EVEN_MIX

FAMILIES = ("auto", "temperature", "bias")  # of calibrators


class CalibrationOptions(NamedTuple):
    """Each field is the argument of `calibrate` with the same name."""

    calibrator: str = "auto"
    sets: str = "lac"
    per_class: bool = False


class Tuned(NamedTuple):
    calibrator: Array | None
    name: str
    biased: bool = False
    # Fits it again to the rows of a mask, where it has enough numbers to flatter its own rows.
    refit: Callable[[Array], Array] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Calibration:
    """One method's fit; docs/calibration.md describes it."""

    calibrator: Array  # as the head's output kind reads it; empty if there is none
    sets: str
    per_class: bool
    nonconformity: Array  # [tested rows, ...]
    truth: Array  # of the same shape: what the task keeps of their labels
    mistakes: Array  # [rows], bool
    measures: dict[str, Array] = field(default_factory=dict)  # each [rows]
    novelty_file: str = ""  # the fit behind `novelty` and `hybrid`, if they are among the measures
    novelty_share: float = EVEN_MIX  # of `hybrid`, with that fit
    raw_information: bool = False  # whether mutual information escapes the calibrator
    biased: bool = False  # whether the calibrator has a bias for each label
    keeps_prediction: bool = False  # whether the prediction is the uncalibrated one
    exit_scales: ExitScales | None = None
    # If given, so many first rows fix the candidates and the start, and only the rest are tested.
    planning_rows: int | None = None
    groups: Array | None = None  # [rows]: a number for each, where some belong together
    cut: Array | None = None  # [rows], bool, where it is known which were cut
    spans: Array | None = None  # [rows, targets]: as `Summary.spans`
    common_inputs: bool = False  # whether any file from this source holds the same few inputs
    near_chance: bool = False
    risk: float = RISK  # of each test. It is less where another model may be tested on these rows.

    def __post_init__(self) -> None:
        (rows,), marks = (
            self.mistakes.shape,
            [a for a in (self.mistakes, self.cut) if a is not None],
        )
        columns = [*self.measures.values(), *marks, *([] if self.groups is None else [self.groups])]
        is_aligned = len(self.truth) == rows - (self.planning_rows or 0) <= rows
        lengths_agree = self.truth.shape == self.nonconformity.shape and is_aligned
        if not lengths_agree or any(values.shape != (rows,) for values in columns):
            raise ValueError("its arrays differ in length")
        if self.spans is not None and (self.spans.ndim != 2 or len(self.spans) != rows):
            raise ValueError("it does not have the widths of each row")
        if any(each.dtype != np.bool for each in marks):
            raise ValueError("its mistakes or its cuts are not true or false")
        if self.groups is not None and not (
            self.groups.dtype.kind == "i" and ((self.groups >= 0) & (self.groups < rows)).all()
        ):
            raise ValueError("its groups are not numbered")
        if not (0 <= self.novelty_share <= 1 and 0 < self.risk <= RISK):
            raise ValueError("its share of novelty or its risk is impossible")

    @property
    def tested(self) -> slice:
        """The rows that `truth` and `nonconformity` are of."""
        return slice(self.planning_rows, None)

    @property
    def tested_groups(self) -> Groups:
        return among(self.groups, self.tested)

    @property
    def defers_cut(self) -> bool:
        return self.cut is not None and int(self.cut.sum()) < ENOUGH_CUT_ROWS

    def decided(self) -> Array:
        """Bool [rows]: those that a limit is tested on."""
        return (
            ~self.cut if self.cut is not None and self.defers_cut else np.ones_like(self.mistakes)
        )

    def error_tests(self, measure: str, kept: Array | None = None) -> ErrorTests:
        """Other limits can raise the error among the accepted, so `kept` marks what they accept."""
        kept = self.decided() if kept is None else kept & self.decided()
        plans = np.arange(len(kept)) < (self.planning_rows or 0)
        tested, planning = (
            RankedMistakes(self.measures[measure][at], self.mistakes[at], among(self.groups, at))
            for at in (kept & ~plans, kept & plans)
        )
        return ErrorTests(tested, None if self.planning_rows is None else planning, self.risk)

    def deferral_threshold(
        self, measure: str, max_error: float, kept: Array | None = None
    ) -> float:
        return deferral_threshold(self.error_tests(measure, kept), max_error, len(self.mistakes))
