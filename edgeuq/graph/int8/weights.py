"""Rounding weights to integers, with a scale for each output channel."""

import numpy as np

from edgeuq.arrays import Array

# x86 without VNNI adds pairs of products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
PRODUCT_LEVELS = 64
STORED_LEVELS = 127  # for weights that are only stored as int8, and multiplied as floats
_BLOCK = 64


def per_channel(weight: Array, axis: int, levels: int) -> tuple[Array, Array]:
    """The nearest levels, and the scales along `axis`."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scales = np.abs(weight).max(axis=others, keepdims=True) / np.float32(levels)
    scales[scales == 0] = 1
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def compensated(matrix: Array, inputs: Array) -> Array:
    """Rounds `matrix` [units, outputs], which is in levels, so that `inputs @ matrix` moves least.

    Units go in turn, and those that follow make up for each one's rounding as far as they vary
    with it (GPTQ, Frantar et al. 2023). The mean error is left to the bias.
    """
    samples, units = inputs.shape
    centred = inputs - inputs.mean(axis=0)
    order = np.argsort(-centred.var(axis=0), kind="stable")
    centred = centred[:, order[::-1]]
    spread = (centred.T @ centred / samples).astype(np.float64)
    # With few samples a unit, much of their correlation is chance. Inputs are in levels, so 1/12
    # is the variance of their own rounding.
    spread[np.diag_indices(units)] *= 1.01 + units / samples
    spread[np.diag_indices(units)] += 1 / 12
    root = np.linalg.cholesky(spread)
    feedback = np.ascontiguousarray((root / root.diagonal())[::-1, ::-1].T, np.float32)

    wanted = matrix[order]
    errors = np.zeros_like(wanted)
    levels = np.empty(matrix.shape, np.int8)
    for start in range(0, units, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for unit, target in enumerate(targets, start):
            target += feedback[unit, start:unit] @ errors[start:unit]
            rounded = np.rint(target).clip(-PRODUCT_LEVELS, PRODUCT_LEVELS)
            levels[order[unit]], errors[unit] = rounded, wanted[unit] - rounded
    return levels
