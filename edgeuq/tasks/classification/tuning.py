"""Choosing a classifier's calibrator by cross-validation: none, a curve, or biases."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks.classification.biases import choose_precision, fit_biases, miscounts_classes
from edgeuq.tasks.classification.curves import (
    apply_curve,
    first_samples,
    fit_curve,
    gaps_below_top,
    row_losses,
)
from edgeuq.uncertainty.calibration import Tuned
from edgeuq.uncertainty.groups import cross_validated, folds_of, simplest_near_best

_PIECES, _ROWS_TO_BEND = (1, 3, 6), 50  # a curve needs so many rows for each piece
# Bounds on the logits that a fit reads: past them, the first samples and rows stand for the rest.
_CHOICE_ROW_VALUES, _CHOICE_VALUES = 2**20, 2**16
_BIAS_ROW_VALUES, _BIAS_VALUES = 2**22, 2**21
_FEWEST_ROWS = 300


def tune(logits: Array, labels: Array, family: str, groups: Array) -> Tuned:
    """`logits` is [rows, K, classes]. A row whose label is negative teaches nothing."""
    if (labels < 0).any():
        known = labels >= 0
        tuned = tune(logits[known], labels[known], family, groups[known])
        refit = tuned.refit
        return tuned._replace(refit=refit and (lambda rows: refit(rows[known])))
    if family == "bias":
        return _with_biases(logits, labels, groups)
    choice, precision = (1, None) if family == "temperature" else _choose(logits, labels, groups)
    if choice == "none":
        return Tuned(None, "none")
    if not isinstance(choice, int):
        return _with_biases(logits, labels, groups, precision)
    curve = fit_curve(first_samples(logits, len(logits)), labels, choice)
    pieces = curve.shape[1]
    return Tuned(curve, f"curve of {pieces} pieces" if pieces > 1 else _temperature(curve[1, 0]))


def _choose(logits: Array, labels: Array, groups: Array) -> tuple[int | str, float | None]:
    """`none`, a number of pieces or `biases`; and the precision of the prior on any biases."""
    few = _first(logits, _CHOICE_ROW_VALUES, _CHOICE_VALUES)
    known, groups = labels[: len(few)], groups[: len(few)]

    def of_curve(pieces: int) -> Array:
        def losses(fitted: Array, judged: Array) -> Array:
            curve = fit_curve(few[fitted], known[fitted], pieces)
            return row_losses(apply_curve(few[judged], curve), known[judged])

        return cross_validated(folds_of(groups), losses)

    losses: dict[int | str, Array] = {"none": row_losses(-gaps_below_top(few), known)}
    losses |= {n: of_curve(n) for n in _PIECES if n == 1 or n * _ROWS_TO_BEND <= len(labels)}
    start, precision = _without_biases(few, known), None
    if miscounts_classes(few, known, start):
        precision, losses["biases"] = choose_precision(few, known, start, groups)
    return simplest_near_best(losses, groups), precision


def _with_biases(
    logits: Array, labels: Array, groups: Array, precision: float | None = None
) -> Tuned:
    few = _first(logits, _BIAS_ROW_VALUES, _CHOICE_VALUES)
    logits, labels = _first(logits, _BIAS_ROW_VALUES, _BIAS_VALUES), labels[: len(few)]
    start = _without_biases(few, labels)
    prior = precision or choose_precision(few, labels, start, groups[: len(few)])[0]

    def refit(rows: Array) -> Array:
        return fit_biases(logits[rows[: len(few)]], labels[rows[: len(few)]], start, prior)

    fitted = fit_biases(logits, labels, start, prior)
    name = f"{_temperature(fitted[0])}, biases {fitted[1:].min():.2f} to {fitted[1:].max():.2f}"
    return Tuned(fitted, name, biased=True, refit=refit if logits.shape[2] > 2 else None)


def _without_biases(logits: Array, labels: Array) -> Array:
    return np.append(fit_curve(logits, labels, 1)[1], np.zeros(logits.shape[2]))


def _first(logits: Array, row_values: int, values: int) -> Array:
    few = logits[: max(row_values // logits.shape[2], _FEWEST_ROWS)]
    return first_samples(few, len(few), values)


def _temperature(slope: float) -> str:
    return f"temperature {1 / slope:.3g}"
