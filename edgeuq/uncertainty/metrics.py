"""How good predictions and their probabilities are. `ranking.py` judges the measures.

`probabilities` is [rows, classes], and `labels` is each row's class index. All sums are in
float64, whatever the input's precision.
"""

import numpy as np

from edgeuq.arrays import Array

BINS = 15


def accuracy(predicted: Array, labels: Array, weights: Array | None = None) -> float:
    return float(np.average(predicted == labels, weights=weights))


def macro_f1(predicted: Array, labels: Array, weights: Array | None = None) -> float:
    """The mean F1 of the classes that occur among the labels or the predictions."""
    weights = np.ones(len(labels)) if weights is None else weights
    classes = int(max(predicted.max(), labels.max())) + 1
    hits = np.bincount(labels, weights * (predicted == labels), classes)
    sizes = np.bincount(labels, weights, classes) + np.bincount(predicted, weights, classes)
    return float(np.mean(2 * hits[sizes > 0] / sizes[sizes > 0]))


def log_losses(probabilities: Array, labels: Array) -> Array:
    """Each row's loss in nats. A probability of 0 costs about 708, so that a mean stays finite."""
    of_label = probabilities[np.arange(len(labels)), labels].astype(np.float64)
    losses: Array = 0.0 - np.log(np.maximum(of_label, np.finfo(np.float64).tiny))
    return losses


def negative_log_likelihood(probabilities: Array, labels: Array) -> float:
    return float(log_losses(probabilities, labels).mean())


def brier_losses(probabilities: Array, labels: Array) -> Array:
    """Each row's squared error, summed over the classes: from 0 to 2."""
    residuals = probabilities.astype(np.float64)
    residuals[np.arange(len(labels)), labels] -= 1
    losses: Array = np.einsum("rc,rc->r", residuals, residuals)
    return losses


def brier_score(probabilities: Array, labels: Array) -> float:
    return float(brier_losses(probabilities, labels).mean())


def expected_calibration_error(
    probabilities: Array, labels: Array, *, bins: int = BINS, equal_mass: bool = False
) -> float:
    """Top-label ECE: the mean gap between confidence and accuracy, over bins of confidence."""
    confidence = probabilities.max(axis=1).astype(np.float64)
    correct = probabilities.argmax(axis=1) == labels
    return binned_gap(confidence_bins(confidence, bins, equal_mass), correct - confidence)


def confidence_bins(confidence: Array, bins: int = BINS, equal_mass: bool = False) -> Array:
    """Each row's bin. Bins are closed on the right, so equal confidences always share one."""
    inner = np.arange(1, bins)
    if equal_mass:
        edges = np.sort(confidence)[-(-inner * len(confidence) // bins) - 1]
    else:
        edges = inner / bins
    return np.searchsorted(edges, confidence, side="left")


def binned_gap(bin_of_row: Array, gaps: Array) -> float:
    """ECE from each row's bin and its correctness less its confidence."""
    return float(np.abs(np.bincount(bin_of_row, gaps)).sum() / len(gaps))


def reliability(confidence: Array, correct: Array, bins: int = BINS) -> tuple[Array, Array, Array]:
    """The rows, the mean confidence and the accuracy of each equal-width bin that has rows."""
    bin_of_row = confidence_bins(confidence, bins)
    rows, claimed, right = (np.bincount(bin_of_row, w) for w in (None, confidence, correct))
    used = rows > 0
    return rows[used], claimed[used] / rows[used], right[used] / rows[used]


def root_mean_squared_error(predicted: Array, targets: Array) -> float:
    return float(np.sqrt(np.mean(np.square(predicted.astype(np.float64) - targets))))


def gaussian_log_losses(errors: Array, std: Array) -> Array:
    """Each row's loss in nats. A `std` of 0 counts as tiny, so that a mean stays finite."""
    std = np.maximum(std, 1e-30)
    losses: Array = np.log(std) + (np.log(2 * np.pi) + np.square(errors / std)) / 2
    return losses


def pinball_losses(quantiles: Array, targets: Array, levels: Array) -> Array:
    """Each row's mean over the levels, from quantiles [rows, levels]."""
    errors = targets[:, None] - quantiles
    losses: Array = np.maximum(levels * errors, (levels - 1) * errors).mean(axis=1)
    return losses
