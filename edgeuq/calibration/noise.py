"""Fitting the one factor on a regression head's noise variance, by its Gaussian NLL."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.metrics import gaussian_log_losses
from edgeuq.uncertainty.regression import Regression

_GRID = np.linspace(-1, 1, 41)
_LOG_RANGES = (12.0, 0.6, 0.03, 0.0015)  # each spans a step of the one before, both ways
_TINY = 1e-30


def tune_noise(summary: Regression, targets: Array) -> tuple[Array, str]:
    """The epistemic variance stays as it is. A grid, since the loss may have several minima."""
    residuals, epistemic = targets - summary.prediction, summary.epistemic_std**2
    noise = np.maximum(summary.noise_variance, _TINY)

    def loss(factor: float) -> float:
        return float(gaussian_log_losses(residuals, np.sqrt(epistemic + factor * noise)).sum())

    factor = max(float(np.mean(residuals**2 / noise)), _TINY)  # the answer if epistemic is 0
    for width in _LOG_RANGES:
        factor = min(factor * np.exp(width * _GRID), key=loss)
    if summary.output.kind == "value":
        return np.array([factor]), f"noise std {np.sqrt(factor):.3g}"
    return np.array([factor]), f"noise std x {np.sqrt(factor):.3g}"
