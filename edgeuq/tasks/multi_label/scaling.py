"""Fitting each label's scale, and its bias if asked for, by the likelihood of the tuning rows.

All labels first share one fit. Each then moves from it as far as its own rows justify, against a
Gaussian prior whose strength is cross-validated. So a rare label stays near the shared fit.
"""

from functools import partial

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import warn
from edgeuq.uncertainty.distributions import log_sigmoid, sigmoid

FAMILIES = ("auto", "temperature", "bias")
_LARGEST_SCALE = 20.0  # and its inverse is the least
_PRIOR_PRECISIONS = (1000.0, 100.0, 10.0, 1.0)  # on a bias, and on a scale as a share of the shared
_FOLDS = 5
_FOLD_VALUES = 2**19  # a bound on the logits that cross-validation reads
_IDENTITY = np.array([[1.0], [0.0]])


def tune_scales(logits: Array, truth: Array, family: str) -> tuple[Array, str]:
    """The calibrator [2, labels] and its name. Both are [rows, labels], in a random order."""
    has_bias = family == "bias"
    shared = _descend(logits.reshape(-1, 1), truth.reshape(-1, 1), _IDENTITY, 1e-6, has_bias)
    if np.isclose(max(shared[0, 0], 1 / shared[0, 0]), _LARGEST_SCALE):
        cause = "nearly all right" if shared[0, 0] > 1 else "predicted no better than by chance"
        warn(
            f"The scale stopped at its bound of {shared[0, 0]:g}, as happens when the rows are "
            f"{cause}. Check the labels, and calibrate on more rows that the model never saw."
        )
    start = shared.repeat(logits.shape[1], axis=1)
    if family == "temperature":
        return start, f"scale {shared[0, 0]:.3g}"
    few = slice(max(_FOLD_VALUES // logits.shape[1], 10 * _FOLDS))
    precision = min(
        _PRIOR_PRECISIONS,
        key=partial(_cross_validated_loss, logits[few], truth[few], start, has_bias),
    )
    fitted = _descend(logits, truth, start, precision, has_bias)
    name = f"scales {fitted[0].min():.2f} to {fitted[0].max():.2f}"
    return fitted, name + ", biases" * has_bias


def label_losses(logits: Array, truth: Array) -> Array:
    """In nats, for each row and label."""
    return -log_sigmoid(np.where(truth, logits, -logits))


def _cross_validated_loss(
    logits: Array, truth: Array, start: Array, has_bias: bool, precision: float
) -> float:
    total = 0.0
    for fold in range(_FOLDS):
        out = np.arange(len(truth)) % _FOLDS == fold
        scales, biases = _descend(logits[~out], truth[~out], start, precision, has_bias)
        total += label_losses(logits[out] * scales + biases, truth[out]).sum()
    return total


def _descend(logits: Array, truth: Array, start: Array, precision: float, has_bias: bool) -> Array:
    """Newton's method for every label at once. A label takes only steps that lower its loss."""
    pull = precision / np.array([start[0] ** 2, np.ones(start.shape[1])])
    bounds = np.array([[[1 / _LARGEST_SCALE], [-np.inf]], [[_LARGEST_SCALE], [np.inf]]])

    def loss(fit: Array) -> Array:
        penalty = (pull * (fit - start) ** 2).sum(axis=0) / 2
        return np.asarray(label_losses(logits * fit[0] + fit[1], truth).sum(axis=0) + penalty)

    fit, least = start.copy(), loss(start)
    for _ in range(100):
        chances = sigmoid(logits * fit[0] + fit[1])
        errors, weights = chances - truth, chances * (1 - chances)
        slopes = np.array([(errors * logits).sum(axis=0), errors.sum(axis=0)]) + pull * (
            fit - start
        )
        at_bound = np.where(slopes[0] > 0, fit[0] <= bounds[0, 0], fit[0] >= bounds[1, 0])
        is_free = np.array([~at_bound, np.full_like(at_bound, has_bias)])
        slopes *= is_free
        own = np.array([(weights * logits**2).sum(axis=0), weights.sum(axis=0)]) + pull
        cross = (weights * logits).sum(axis=0) * is_free.all(axis=0)
        step = (slopes * own[::-1] - slopes[::-1] * cross) / (own.prod(axis=0) - cross**2)
        step /= np.maximum(1, np.abs(step).max(axis=0) / _LARGEST_SCALE)
        waiting = (step * slopes).sum(axis=0) > 1e-7
        before = least.sum()
        for halvings in range(20):
            if not waiting.any():
                break
            tried = np.clip(fit - step / 2**halvings, *bounds)
            better = waiting & ((losses := loss(tried)) < least)
            fit[:, better], least[better], waiting = (
                tried[:, better],
                losses[better],
                waiting & ~better,
            )
        if least.sum() == before:
            break
    return fit
