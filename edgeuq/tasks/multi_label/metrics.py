"""How good lists of labels are. `predicted`, `truth` and `probabilities` are [rows, labels]."""

import math

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.metrics import BINS, confidence_bins


def f1_scores(hits: Array, sizes: Array) -> dict[str, float]:
    """From each label's right predictions, and its predictions and true rows added together."""
    if not sizes.any():
        return {"micro_f1": math.nan, "macro_f1": math.nan}
    each = 2 * hits[sizes > 0] / sizes[sizes > 0]
    return {"micro_f1": float(2 * hits.sum() / sizes.sum()), "macro_f1": float(each.mean())}


def gaps_by_bin(probabilities: Array, truth: Array) -> Array:
    """[rows, bins]. The sizes of their means over the rows add up to the ECE over labels."""
    rows, labels = truth.shape
    cells = confidence_bins(probabilities.ravel()) + BINS * np.arange(rows).repeat(labels)
    sums = np.bincount(cells, (truth - probabilities).ravel(), rows * BINS)
    return np.asarray(sums.reshape(rows, BINS) / labels)


def recalls(sets: Array, truth: Array) -> Array:
    """For each row that has a label, the share of its labels in its set."""
    counts = truth.sum(axis=1)
    return np.asarray((sets & truth).sum(axis=1)[counts > 0] / counts[counts > 0])
