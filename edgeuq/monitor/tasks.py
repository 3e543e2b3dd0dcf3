"""What a monitor needs to know of each task, beyond what its reference counts."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.tasks import per_task
from edgeuq.tasks.multi_label import MultiLabel
from edgeuq.tasks.task import Labels
from edgeuq.uncertainty.calibration import Calibration

Fields = Mapping[str, Array]  # as `Scores.fields` gives them


class TaskWatch(Protocol):
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        """As `Task.answers`, for the truth. A list's last column marks an unknown label."""

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        """How many rows set the limit; with `per_class`, each label's."""

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        """The share of a row's truth that is left out, or NaN: [rows, as `coverage_rows`]."""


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


class LabelListWatch(LabelsWatch):
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        answers = MultiLabel().answers(truth[:, :-1], labels)
        answers[:, -1] ^= truth[:, -1]  # which makes it an answer that no model gives
        return answers

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        return self.left_out(fields["set"], truth[:, :-1], per_class)


class ValueWatch:
    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return np.zeros((len(truth), 0), bool)

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        return np.array([len(fit.nonconformity)])

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        is_outside = (truth < fields["lower"]) | (truth > fields["upper"])
        return np.asarray(is_outside.reshape(len(truth), -1).any(axis=1, keepdims=True), float)


WATCHES: dict[str, TaskWatch] = per_task(
    classification=ClassWatch(), multi_label=LabelListWatch(), regression=ValueWatch()
)


def wrong(manifest: Manifest, fields: Fields, truth: Array) -> Array:
    """[rows, 1], with NaN for a deferred row."""
    given, is_true = _answers(manifest, fields, truth)
    return np.where(fields["defer"], np.nan, (given != is_true).any(axis=1))[:, None]


def missed(manifest: Manifest, labels: Sequence[int], fields: Fields, truth: Array) -> Array:
    """[rows, those labels], with NaN where a row does not have one."""
    given, is_true = (each[:, list(labels)] for each in _answers(manifest, fields, truth))
    return np.where(is_true, ~given & ~fields["defer"][:, None], np.nan)


def uncovered(
    manifest: Manifest, per_class: bool, if_accepted: bool, fields: Fields, truth: Array
) -> Array:
    shares = WATCHES[manifest.task.name].uncovered(fields, truth, per_class)
    return np.where(fields["defer"][:, None], np.nan, shares) if if_accepted else shares


def _answers(manifest: Manifest, fields: Fields, truth: Array) -> tuple[Array, Array]:
    task, labels = manifest.task, manifest.labels
    return task.answers(fields["prediction"], labels), WATCHES[task.name].true_answers(
        truth, labels
    )
