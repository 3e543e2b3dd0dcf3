"""Fitting the one factor on a regression head's noise variance, by its Gaussian NLL."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import warn
from edgeuq.spelling import option
from edgeuq.tasks.regression.metrics import gaussian_log_losses
from edgeuq.tasks.regression.results import Distribution

_GRID = np.linspace(-1, 1, 41)
_LOG_RANGES = (12.0, 0.6, 0.03, 0.0015)  # each spans a step of the one before, both ways
_TINY = 1e-30
_TOO_WIDE = 1.25  # how many times the errors' size a calibrated `std` may be without a warning


def tune_noise(summary: Distribution, targets: Array) -> tuple[Array, str]:
    """The epistemic variance stays as it is. A grid, since the loss may have several minima.

    The likelihood alone often gives no noise at all where the samples spread widely. Weighting it
    by the noise's std prevents that, and is the usual n - 1 where they do not spread.
    """
    residuals, epistemic = targets - summary.prediction, summary.epistemic_std**2
    noise = np.maximum(summary.noise_variance, _TINY)

    def loss(factor: float) -> float:
        losses = gaussian_log_losses(residuals, np.sqrt(epistemic + factor * noise))
        return float(losses.sum() - np.log(factor) / 2)

    factor = max(float(np.mean(residuals**2 / noise)), _TINY)  # about right if epistemic is 0
    for width in _LOG_RANGES:
        factor = min(factor * np.exp(width * _GRID), key=loss)
    if epistemic.any() and np.mean(residuals**2 / (epistemic + factor * noise)) < _TOO_WIDE**-2:
        warn(
            "A method's samples spread further than its errors, so its `std` stays too wide. "
            f"Intervals from {option('--coverage')} still hold. For mc, calibrate and score with "
            f"a lower {option('--dropout-rate')}."
        )
    if summary.output.kind == "value":
        return np.array([factor]), f"noise std {np.sqrt(factor):.3g}"
    return np.array([factor]), f"noise std x {np.sqrt(factor):.3g}"
