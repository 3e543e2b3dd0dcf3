"""What a monitor needs to know of each task, beyond what its reference counts."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks import per_task
from edgeuq.tasks.classification import Classification
from edgeuq.tasks.classification.curves import apply_curve
from edgeuq.tasks.classification.results import SET_RULES
from edgeuq.tasks.multi_label import MultiLabel
from edgeuq.tasks.task import Labels
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.distributions import sigmoid
from edgeuq.uncertainty.summary import Output

Fields = Mapping[str, Array]  # as `Scores.fields` gives them; a probability left out is NaN

# Results are saved with as few as three digits, as by a spreadsheet.
_SAVED_RELATIVE, _SAVED_ABSOLUTE = 5e-3, 1e-6

_LEAST_PROBABILITY = 1e-7  # pandas saves ten decimals, so the log of a smaller one is lost
_TIE = 0.01  # classes this near each other may have been rounded into another order

_WRITTEN = 2e-6  # of each number's size; a narrow interval is a difference of large ones


class TaskWatch(Protocol):
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        """As `Task.answers`, for the truth. A list's last column marks an unknown label."""

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        """How many rows set the limit; with `per_class`, each label's."""

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        """The share of a row's truth that is left out, or NaN: [rows, as `coverage_rows`]."""

    def covered_otherwise(
        self, fields: Fields, cover: Cover, output: Output, labels: Labels
    ) -> Array:
        """Bool [rows]: those whose set or interval this cover cannot have given."""

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Bool [rows]: those that this calibrator cannot have given from a single sample."""


def surely_above(values: Array, limit: Array | float) -> Array:
    """Whatever rounding did to the values. False for NaN."""
    return np.asarray(values > limit + _SAVED_RELATIVE * np.abs(values) + _SAVED_ABSOLUTE)


def surely_below(values: Array, limit: Array | float) -> Array:
    return surely_above(-values, -limit)


def in_any_target(found: Array) -> Array:
    return np.asarray(found.any(axis=1) if found.ndim > 1 else found)


def width_sides(fields: Fields, widest: Array) -> tuple[Array, Array]:
    """The rows with an interval that is surely too wide, and those that surely have none."""
    width, slack = fields["upper"] - fields["lower"], _WRITTEN * np.abs(fields["prediction"])
    widest = np.minimum(widest, np.finfo(np.float32).max)
    may_be_wide = ~surely_below(width + slack, widest)
    return in_any_target(surely_above(width - slack, widest)), ~in_any_target(may_be_wide)


class LabelsWatch:
    """What the tasks share whose answers are labels."""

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


class ClassWatch(LabelsWatch):
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return np.asarray(truth[:, None] == np.arange(len(labels)))

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        sets = fields["set"]
        shares = self.left_out(sets, truth[:, None] == np.arange(sets.shape[1]), per_class)
        return shares if per_class else np.nan_to_num(shares, nan=1)  # a class that no set has

    def covered_otherwise(
        self, fields: Fields, cover: Cover, output: Output, labels: Labels
    ) -> Array:
        sets, probabilities = fields["set"], fields["probabilities"]
        known = np.nan_to_num(probabilities)
        scores = np.where(np.isnan(probabilities), np.nan, SET_RULES[cover.rule](known))
        slack = _TIE * known  # a score near 1 has lost the digits of its own probability
        if cover.rule != "lac":
            ascending = np.sort(known, axis=1)
            ties = np.diff(ascending, axis=1) < _TIE * ascending[:, 1:]
            slack = _TIE + (ascending[:, 1:] * ties).sum(axis=1, keepdims=True)
        is_kept = cover.keep_top & Classification().answers(fields["prediction"], labels)
        wrongly_in = sets & ~is_kept & surely_above(scores - slack - cover.limits, 0)
        wrongly_out = ~sets & surely_below(scores + slack - cover.limits, 0)
        is_emptied = cover.keep_top & ~sets.any(axis=1)
        return np.asarray((wrongly_in | wrongly_out).any(axis=1) | is_emptied)

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Undoing the calibrator gives the logits back, and `pl_variance` tells their spread."""
        probabilities = fields["probabilities"]
        is_told = np.asarray((probabilities >= _LEAST_PROBABILITY).all(axis=1))
        is_told &= "pl_variance" in fields
        if not is_told.any():
            return is_told
        logs = np.log(np.where(is_told[:, None], probabilities, 1.0))
        spread = _uncalibrated(logs, calibrator).std(axis=1)
        stated = np.sqrt(np.abs(fields["pl_variance"]))
        return np.asarray(is_told & ~np.isclose(spread, stated, rtol=0.02, atol=0.02))


def _uncalibrated(logs: Array, calibrator: Array | None) -> Array:
    if calibrator is None:
        return logs
    if calibrator.ndim == 1:  # a temperature and biases
        return np.asarray((logs - calibrator[1:]) / calibrator[0])
    starts, slopes = calibrator
    return apply_curve(logs, np.array([-apply_curve(-starts, calibrator), 1 / slopes]))


class LabelListWatch(LabelsWatch):
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        answers = MultiLabel().answers(truth[:, :-1], labels)
        answers[:, -1] ^= truth[:, -1]  # which makes it an answer that no model gives
        return answers

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        return self.left_out(fields["set"], truth[:, :-1], per_class)

    def covered_otherwise(
        self, fields: Fields, cover: Cover, output: Output, labels: Labels
    ) -> Array:
        sets, probabilities = fields["set"], fields["probabilities"]
        least, is_kept = sigmoid(-np.asarray(cover.limits)), fields["prediction"] & cover.keep_top
        wrongly_in = sets & ~is_kept & surely_below(probabilities, least)
        wrongly_out = ~sets & (is_kept | surely_above(probabilities, least))
        return np.asarray((wrongly_in | wrongly_out).any(axis=1))

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """None: every field of a single sample is calibrated, so none shows what went in."""
        return np.zeros(len(fields["prediction"]), bool)


class ValueWatch:
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return np.zeros((len(truth), 0), bool)

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        return np.array([len(fit.nonconformity)])

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        is_outside = in_any_target((truth < fields["lower"]) | (truth > fields["upper"]))
        return is_outside.astype(float)[:, None]

    def covered_otherwise(
        self, fields: Fields, cover: Cover, output: Output, labels: Labels
    ) -> Array:
        size = np.abs(fields["prediction"])
        reach = 2 * fields.get("std", np.zeros_like(size))
        if output.levels:
            reach = fields[f"q{output.levels[-1]}"] - fields[f"q{output.levels[0]}"]
        width, expected = fields["upper"] - fields["lower"], cover.limits * reach
        slack = _WRITTEN * (size + output.target_std) * (1 + cover.limits)
        is_wider = surely_above(width, expected + slack)
        return in_any_target(is_wider | surely_below(width, expected - slack))

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Only a head that gives a bare value shows it: its noise is the calibrator itself."""
        if output.kind != "value" or calibrator is None:
            return np.zeros(len(fields["prediction"]), bool)
        noise, expected = fields["aleatoric_std"], np.sqrt(calibrator)
        return in_any_target(surely_above(noise, expected) | surely_below(noise, expected))


WATCHES: dict[str, TaskWatch] = per_task(
    classification=ClassWatch(), multi_label=LabelListWatch(), regression=ValueWatch()
)
