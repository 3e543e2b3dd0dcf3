"""The calibrator that can move a class: `softmax(z / T + b)` (Alexandari et al. 2020).

It is stored as [1 + classes]: 1 / T, then each class's bias. A Gaussian prior pulls the biases
toward 0, by an amount that is cross-validated, so that it is safe with few rows a class. As for a
curve, a fit takes logits [rows, K, classes], and its loss is the NLL of their mean softmax.
"""

from collections.abc import Callable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks.classification.curves import (
    FREE_SLOPE,
    MAX_TEMPERATURE,
    gaps_below_top,
    laid_out,
    row_losses,
    slope_prior,
)
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.groups import folds_of, simplest_near_best

_PRIOR_PRECISIONS = (1e4, 100.0, 10.0, 3.0, 1.0, 0.3, 0.03)  # each fit starts from the one before


def apply_biases(logits: Array, calibrator: Array) -> Array:
    calibrated: Array = calibrator[1:] - gaps_below_top(logits) * calibrator[0]
    return calibrated


def miscounts_classes(logits: Array, labels: Array, fit: Array) -> bool:
    """Whether the classes occur more or less often than their probabilities add up to.

    This is cheap, and spares most calibrations a search for biases that would find nothing.
    """
    chances = softmax(apply_biases(logits, fit)).mean(axis=1)
    surplus = np.bincount(labels, minlength=chances.shape[1]) - chances.sum(axis=0)
    chi_square = (np.square(surplus) / ((chances * (1 - chances)).sum(axis=0) + 1)).sum()
    return bool(chi_square > len(surplus) + 3 * np.sqrt(2 * len(surplus)))


def choose_precision(
    logits: Array, labels: Array, start: Array, groups: Array
) -> tuple[float, Array]:
    """With its cross-validated losses. From the strongest prior, until one is clearly worse."""
    folds = folds_of(groups)
    fits, losses = dict.fromkeys(np.unique(folds), start), {}
    for precision in _PRIOR_PRECISIONS:
        losses[precision] = np.empty(len(labels))
        for fold, before in fits.items():
            out = folds == fold
            fits[fold] = fit_biases(logits[~out], labels[~out], before, precision)
            losses[precision][out] = _losses(logits[out], labels[out], fits[fold])
        best = min(losses, key=lambda each: losses[each].sum())
        if losses[precision].sum() > losses[best].sum() + 2:
            break
    chosen = simplest_near_best(
        {each: losses[each] for each in (_PRIOR_PRECISIONS[0], best)}, groups
    )
    return chosen, losses[chosen]


def fit_biases(logits: Array, labels: Array, start: Array, precision: float) -> Array:
    """Newton's method within the bounds on T. It takes only steps that lower the penalised loss."""
    logits = laid_out(logits)
    # `start` is as steep as several samples may get before they turn into votes.
    steepest = max(start[0], FREE_SLOPE) if logits.shape[1] > 1 else MAX_TEMPERATURE

    def objective(fit: Array) -> float:
        penalty = slope_prior(fit[0])[0] + precision / 2 * fit[1:] @ fit[1:]
        return float(_losses(logits, labels, fit).sum() + penalty)

    fit, least = start, objective(start)
    for _ in range(100):
        step, promised = _newton_step(logits, labels, fit, precision, steepest)
        if promised < 1e-5:
            break
        step /= max(1, np.abs(step).max() / MAX_TEMPERATURE)
        for halvings in range(30):
            trial = fit - step / 2**halvings
            trial[0] = np.clip(trial[0], 1 / MAX_TEMPERATURE, steepest)
            if (value := objective(trial)) < least:
                break
        else:
            break
        fit, least = trial, value
    return fit


def _losses(logits: Array, labels: Array, fit: Array) -> Array:
    return row_losses(-gaps_below_top(apply_biases(logits, fit)), labels)


def _newton_step(
    logits: Array, labels: Array, fit: Array, precision: float, steepest: float
) -> tuple[Array, float]:
    """The step, and its product with the gradient.

    The Hessian holds each sample's share of the likelihood. It is never formed, since with a
    thousand classes solving it would take longer than all the rest.
    """
    rows, k, classes = logits.shape
    gaps = gaps_below_top(logits).reshape(rows * k, classes)
    truth = np.arange(rows * k), labels.repeat(k)
    logs = -gaps_below_top(fit[1:] - gaps * fit[0])
    of_label, chances = logs[truth], np.exp(logs, out=logs)
    totals = chances.sum(axis=1)
    chances /= totals[:, None]
    of_label = (of_label - np.log(totals)).reshape(rows, k)
    shares = np.exp(of_label - np.logaddexp.reduce(of_label, axis=1, keepdims=True)).ravel()

    gaps -= np.vecdot(gaps, chances)[:, None]
    _, pull, bend = slope_prior(fit[0])
    slope, expected = shares @ gaps[truth] + pull, shares @ chances
    is_free = fit[0] > 1 / MAX_TEMPERATURE if slope > 0 else fit[0] < steepest
    surplus = expected - np.bincount(labels, minlength=classes) + precision * fit[1:]
    gradient = np.append(slope * is_free, surplus)
    cross = -np.einsum("r,rc,rc->c", shares, chances, gaps) * is_free
    own = np.einsum("r,rc,rc,rc->", shares, chances, gaps, gaps) + bend

    def times(step: Array) -> Array:
        biases = step[1:]
        of_biases = (expected + precision) * biases - (shares * (chances @ biases)) @ chances
        return np.append(own * step[0] + cross @ biases, cross * step[0] + of_biases)

    step = _solve(times, gradient, np.append(own, expected + precision))
    return step, float(step @ gradient)


def _solve(times: Callable[[Array], Array], target: Array, diagonal: Array) -> Array:
    """Conjugate gradients, preconditioned by about the matrix's diagonal."""
    solution, residual = np.zeros_like(target), target.copy()
    direction = residual / diagonal
    size = first_size = residual @ direction
    for _ in range(50):
        if size <= 1e-8 * first_size:
            break
        pushed = times(direction)
        length = size / (direction @ pushed)
        solution += length * direction
        residual -= length * pushed
        size, before = residual @ (residual / diagonal), size
        direction = residual / diagonal + size / before * direction
    return solution
