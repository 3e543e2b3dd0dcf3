"""What every task provides. docs/dev/architecture.md says how to add one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import warn
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.table import show_some
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions, Tuned
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.groups import numbered
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.summary import Output, Summary

Labels = Sequence[str]  # the model's, in the order of its outputs


class Truth(NamedTuple):
    values: Array  # with the rows first
    unknown: Array  # a label of each row that the model lacks, or ""


class Task(Protocol):
    """What an answer is. `truth` is the `values` that `read_truth` gives."""

    name: str
    does: str  # completes "This model ...", for messages
    kinds: Mapping[str, type[Summary]]  # the output kinds of its heads
    lists_labels: bool  # whether a row has any number of labels, and not exactly one
    fittable: tuple[str, ...]  # the methods that `edgeuq fit` can add
    marks: Mapping[str, Sequence[float]]  # the fields that a reference counts, and at which levels

    @property
    def why_not_defer(self) -> str | None:
        """The reason for refusing a limit on errors, where that has no meaning."""

    def check_scoring(self, options: ScoreOptions) -> None:
        """Refuses what has no meaning for such answers."""

    def faults(self, output: Output, labels: Labels) -> Iterator[str]:
        """What is impossible in a head's output, as a clause about that head."""

    def describe(self, output: Output, labels: Labels) -> str: ...

    def read_truth(
        self, written: Sequence[str], numbers: Array, labels: Labels, strict: bool = True
    ) -> Truth:
        """From a label cell for each row. `numbers` are the rows', for messages."""

    def read_clusters(self, rows: Rows, labels: Labels) -> Array | None:
        """Each row's cluster for a novelty fit; None to take the model's own predictions."""

    def head_output(self, method: str, kind: str | None, labels: Labels, has_ood: bool) -> Output:
        """What a head that is about to be fitted will give."""

    def check_calibration(self, options: CalibrationOptions) -> None: ...

    def tuning_samples(self, raw: Any, tuning_rows: int) -> Array:
        """As little of some rows' samples as `tune` needs: [rows, any K, outputs]."""

    def tune(self, raw: Any, truth: Array, family: str, groups: Array) -> Tuned:
        """From the summary of rows in random order to a calibrator."""

    def misfit(self, summary: Any, truth: Array) -> Array:
        """A number for each row, which grows as the model does worse on it."""

    def stored_truth(self, truth: Array) -> Array:
        """As much of the truth as a calibration must keep, laid out as its nonconformity is."""

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]: ...

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        """What makes sets or intervals; None unless the options ask for a coverage."""

    def answers(self, prediction: Array, labels: Labels) -> Array:
        """Bool [rows, answers], whose mix a reference counts. The labels come first."""

    def count_answers(self, labels: Labels) -> int: ...

    def outcomes(self, summary: Any, truth: Array) -> dict[str, Array]:
        """A few numbers for each row, from which `figures` follow."""

    def figures(self, outcomes: Mapping[str, Array], labels: Labels) -> dict[str, float]:
        """By title, those that `calibrate` shows. The first says how right the answers are."""


def read_open_truth(task: Task, written: Sequence[str], numbers: Array, labels: Labels) -> Truth:
    """A label that the model lacks is a mistake of the model's, unless most rows have one."""
    truth = task.read_truth(written, numbers, labels, strict=False)
    is_slip = 2 * np.count_nonzero(truth.unknown != "") > len(written)
    return task.read_truth(written, numbers, labels) if is_slip else truth


def kinds_of(task: Task, truth: Array) -> Array:
    """A number for each row, which is the same where sorting by label would make neighbours."""
    steps = np.diff(truth, axis=0) if task.why_not_defer else None
    if steps is not None and ((steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)).any():
        return np.arange(len(truth))  # sorted by its target, so its order shows nothing else
    return numbered(task.stored_truth(truth))


def is_near_chance(figure: float, labels: Labels) -> bool:
    """For the first of a task's figures. Labels in another order than the outputs' score so."""
    return len(labels) > 1 and figure < 0.1 + 0.9 / len(labels)


def warn_if_near_chance(title: str, figure: float, labels: Labels) -> None:
    if is_near_chance(figure, labels):
        warn(
            f"The {title} on these rows is {figure:.1%}, which is near chance or below it. The "
            "order of the labels may be wrong: the model's outputs are read as "
            f"{show_some(labels)}. If so, export it again with {option('--labels')}; if the "
            "file's labels are indices, check that they count in that order, from 0."
        )
