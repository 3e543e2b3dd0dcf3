"""Fitting each label's scale, and its bias where that is needed, by the likelihood.

All labels first share one fit. Each then moves from it as far as its own rows justify, against a
Gaussian prior whose strength is cross-validated. So a rare label stays near the shared fit.
"""

from functools import partial

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.calibration import Tuned
from edgeuq.uncertainty.distributions import log_sigmoid, sigmoid
from edgeuq.uncertainty.groups import cross_validated, folds_of, simplest_near_best

_LARGEST_SCALE = 20.0  # and its inverse is the least
_PRIOR_PRECISIONS = (1000.0, 100.0, 10.0, 1.0)  # on a bias, and on a scale as a share of the shared
_SHARED_PRECISION = 2.0  # toward no change, which rows with few mistakes cannot overcome
_FOLD_VALUES = 2**19  # a bound on the logits that cross-validation reads
_IDENTITY = np.array([[1.0], [0.0]])


def tune_scales(logits: Array, truth: Array, family: str, groups: Array) -> Tuned:
    """The calibrator is [2, labels]. Both arrays are [rows, labels], in a random order."""
    if family == "temperature":
        start = _shared(logits, truth, has_bias=False)
        return Tuned(start, f"scale {start[0, 0]:.3g}")
    few = slice(max(_FOLD_VALUES // logits.shape[1], 50))
    starts, precisions, losses, folds = {}, {}, {}, folds_of(groups[few])
    for has_bias in (True,) if family == "bias" else (False, True):
        starts[has_bias] = _shared(logits, truth, has_bias)
        judge = partial(
            _cross_validated, logits[few], truth[few], folds, starts[has_bias], has_bias
        )
        found = {precision: judge(precision) for precision in _PRIOR_PRECISIONS}
        precisions[has_bias], losses[has_bias] = min(found.items(), key=lambda each: each[1].sum())
    has_bias = simplest_near_best(losses, groups[few])

    def refit(rows: Array | slice) -> Array:
        return _descend(logits[rows], truth[rows], starts[has_bias], precisions[has_bias], has_bias)

    fitted = refit(slice(None))
    name = f"scales {fitted[0].min():.2f} to {fitted[0].max():.2f}" + ", biases" * has_bias
    return Tuned(fitted, name, has_bias, refit)


def _shared(logits: Array, truth: Array, has_bias: bool) -> Array:
    flat = logits.reshape(-1, 1), truth.reshape(-1, 1)
    return _descend(*flat, _IDENTITY, _SHARED_PRECISION, has_bias).repeat(logits.shape[1], axis=1)


def label_losses(logits: Array, truth: Array) -> Array:
    """In nats, for each row and label."""
    return -log_sigmoid(np.where(truth, logits, -logits))


def _cross_validated(
    logits: Array, truth: Array, folds: Array, start: Array, has_bias: bool, precision: float
) -> Array:
    def losses(fitted: Array, judged: Array) -> Array:
        scales, biases = _descend(logits[fitted], truth[fitted], start, precision, has_bias)
        return np.asarray(label_losses(logits[judged] * scales + biases, truth[judged]).sum(axis=1))

    return cross_validated(folds, losses)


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
