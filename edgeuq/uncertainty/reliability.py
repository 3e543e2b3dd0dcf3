"""Whether confidence matches how often it is right, over bins of confidence."""

import numpy as np

from edgeuq.arrays import Array

BINS = 15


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
