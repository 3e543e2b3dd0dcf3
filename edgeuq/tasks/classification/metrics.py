"""How good a classifier's labels and probabilities are.

`probabilities` is [rows, classes], and `labels` is each row's class index, or -1 for a class
that the model lacks. All sums are in float64, whatever the input's precision.
"""

import numpy as np

from edgeuq.arrays import Array


def accuracy(predicted: Array, labels: Array, weights: Array | None = None) -> float:
    return float(np.average(predicted == labels, weights=weights))


def macro_f1(predicted: Array, labels: Array, weights: Array | None = None) -> float:
    """The mean F1 of the classes that occur among the labels or the predictions."""
    weights = np.ones(len(labels)) if weights is None else weights
    classes = int(max(predicted.max(), labels.max())) + 2
    labels = labels % classes
    hits = np.bincount(labels, weights * (predicted == labels), classes)
    sizes = np.bincount(labels, weights, classes) + np.bincount(predicted, weights, classes)
    return float(np.mean(2 * hits[sizes > 0] / sizes[sizes > 0]))


def log_losses(probabilities: Array, labels: Array) -> Array:
    """Each row's loss in nats. A probability of 0 costs about 708, so that a mean stays finite.

    It is NaN for a class that the model lacks, which has no probability to judge.
    """
    of_label = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    losses: Array = 0.0 - np.log(np.maximum(of_label, np.finfo(np.float64).tiny))
    return np.where(labels < 0, np.nan, losses)


def brier_losses(probabilities: Array, labels: Array) -> Array:
    """Each row's squared error, summed over the classes: from 0 to 2."""
    residuals = probabilities.astype(np.float64)
    residuals[np.arange(len(labels)), labels] -= labels >= 0
    losses: Array = np.einsum("rc,rc->r", residuals, residuals) + (labels < 0)
    return losses
