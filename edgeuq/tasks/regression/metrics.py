"""How good a predicted number and its distribution are."""

import numpy as np

from edgeuq.arrays import Array


def root_mean_squared_error(predicted: Array, targets: Array) -> float:
    return float(np.sqrt(np.mean(np.square(predicted.astype(np.float64) - targets))))


def gaussian_log_losses(errors: Array, std: Array) -> Array:
    """Each row's loss in nats. A `std` of 0 counts as tiny, so that a mean stays finite."""
    std = np.maximum(std, 1e-30)
    losses: Array = np.log(std) + (np.log(2 * np.pi) + np.square(errors / std)) / 2
    return losses


def pinball_losses(quantiles: Array, targets: Array, levels: Array) -> Array:
    """Each row's mean over the levels, from quantiles [rows, levels]."""
    errors = targets[..., None] - quantiles
    losses: Array = np.maximum(levels * errors, (levels - 1) * errors).mean(axis=-1)
    return losses
