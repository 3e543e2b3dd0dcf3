"""What a monitor needs to know of a task. Its folder's `monitor` module offers one as `WATCH`."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.folders import module_for
from edgeuq.tasks.task import Labels, Task
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.reference import HIGH, MOSTLY_HIGH
from edgeuq.uncertainty.summary import Output

Fields = Mapping[str, Array]  # as `Scores.fields` gives them; a probability left out is NaN

# Results are saved with as few as three digits, as by a spreadsheet.
_SAVED_RELATIVE, _SAVED_ABSOLUTE = 5e-3, 1e-6


class TaskWatch(Protocol):
    @property
    def marks(self) -> Mapping[str, Sequence[float]]:
        """The fields whose distribution is watched, and at which levels."""

    def name_answers(self, labels: Labels) -> list[str]:
        """Of the answers whose mix is watched. The labels come first, in their order."""

    def answers(self, prediction: Array, labels: Labels) -> Array:
        """Bool [rows, answers]."""

    def true_answers(self, truth: Array, labels: Labels) -> Array: ...

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        """How many threshold rows set the limit; with `per_class`, each label's."""

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        """The share of a row's truth that is left out, or NaN: [rows, as `coverage_rows`]."""

    def covered_otherwise(self, fields: Fields, cover: Cover, output: Output) -> Array:
        """Bool [rows]: those whose set or interval this cover cannot have given."""

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Bool [rows]: those that this calibrator cannot have given from a single sample."""


def watch_of(task: Task) -> TaskWatch:
    own: TaskWatch = module_for("monitor", task).WATCH
    return own


def surely_above(values: Array, limit: Array | float) -> Array:
    """Whatever rounding did to the values. False for NaN."""
    return np.asarray(values > limit + _SAVED_RELATIVE * np.abs(values) + _SAVED_ABSOLUTE)


def surely_below(values: Array, limit: Array | float) -> Array:
    return surely_above(-values, -limit)


class LabelsWatch:
    """What the tasks share whose answers are labels."""

    @property
    def marks(self) -> Mapping[str, Sequence[float]]:
        return {"novelty": HIGH, "least_confidence": MOSTLY_HIGH}

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        if fit.per_class:
            return np.bincount(fit.truth[fit.truth >= 0], minlength=len(labels))
        return np.array([np.count_nonzero((fit.truth.reshape(len(fit.truth), -1) >= 0).any(1))])

    @staticmethod
    def left_out(sets: Array, is_true: Array, per_class: bool) -> Array:
        """Both are bool [rows, labels]. A row without a true label can lose none."""
        missing, counts = is_true & ~sets, is_true
        if not per_class:
            missing, counts = (each.sum(axis=1, keepdims=True) for each in (missing, counts))
        return np.where(counts, missing / np.maximum(counts, 1), np.nan)
