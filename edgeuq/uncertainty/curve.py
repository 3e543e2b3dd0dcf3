"""The calibrator for logits: an increasing curve over each logit's gap below the largest.

The curve is piecewise linear, stored as [2, pieces]: the gap at which each piece starts, and its
slope. One piece of slope 1 / T is temperature scaling. Any curve keeps the order of the classes.
"""

import numpy as np

from edgeuq.arrays import Array


def gaps_below_top(logits: Array) -> Array:
    gaps: Array = np.maximum.reduce(logits, axis=-1, keepdims=True) - logits.astype(np.float64)
    return gaps


def piece_lengths(gaps: Array, starts: Array) -> Array:
    """How much of each gap lies within each piece: [pieces, *gaps.shape]."""
    lengths: Array = np.maximum(gaps - starts.reshape(-1, *(1,) * gaps.ndim), 0)
    lengths[:-1] -= lengths[1:]
    return lengths


def apply_curve(logits: Array, curve: Array) -> Array:
    """Calibrated logits, of which the largest is 0."""
    gaps = gaps_below_top(logits)
    starts, slopes = curve.tolist()
    calibrated: Array = gaps * -slopes[0]
    for start, before, after in zip(starts[1:], slopes, slopes[1:], strict=False):
        calibrated += np.maximum(gaps - start, 0) * (before - after)
    return calibrated


def is_curve(curve: Array) -> bool:
    if curve.ndim != 2 or len(curve) != 2 or not curve.size:
        return False
    starts, slopes = curve
    return bool(starts[0] == 0 and (np.diff(starts) > 0).all() and (slopes > 0).all())
