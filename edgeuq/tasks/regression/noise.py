"""Fitting a factor on each target's noise variance, by its Gaussian NLL."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import warn
from edgeuq.spelling import option
from edgeuq.tables.table import show_some
from edgeuq.tasks.regression.metrics import gaussian_log_losses
from edgeuq.tasks.regression.results import Distribution
from edgeuq.uncertainty.calibration import Tuned

_GRID = np.linspace(-1, 1, 41)
_LOG_RANGES = (12.0, 0.6, 0.03, 0.0015)  # each spans a step of the one before, both ways
_TINY = 1e-30
_TOO_WIDE = 1.25  # how many times the errors' size a calibrated `std` may be without a warning


def tune_noise(summary: Distribution, targets: Array) -> Tuned:
    """The epistemic variance stays as it is."""
    residuals, epistemic, noise = (
        each.reshape(len(targets), -1)
        for each in (
            targets - summary.prediction,
            summary.epistemic_std**2,
            np.maximum(summary.noise_variance, _TINY),
        )
    )

    def fit(rows: Array | slice) -> Array:
        columns = zip(residuals[rows].T, epistemic[rows].T, noise[rows].T, strict=True)
        return np.array([_noise_factor(*each) for each in columns])

    factors = fit(slice(None))
    squares = np.mean(residuals**2 / (epistemic + factors * noise), axis=0)
    if (epistemic.any(axis=0) & (squares < _TOO_WIDE**-2)).any():
        warn(
            "A method's samples spread further than its errors, so its `std` stays too wide. "
            f"Intervals from {option('--coverage')} still hold. For mc, calibrate and score with "
            f"a lower {option('--dropout-rate')}."
        )
    stds = show_some([f"{std:.3g}" for std in np.sqrt(factors)], 3)
    name = f"noise std {stds}" if summary.output.kind == "value" else f"noise std x {stds}"
    # The scales of several targets decide which is a row's worst, so other rows must set them.
    return Tuned(factors, name, refit=fit if len(factors) > 1 else None)


def _noise_factor(residuals: Array, epistemic: Array, noise: Array) -> float:
    """By a grid, since the loss may have several minima.

    The likelihood alone often gives no noise at all where the samples spread widely. Weighting it
    by the noise's std prevents that, and is the usual n - 1 where they do not spread.
    """

    def loss(factor: float) -> float:
        losses = gaussian_log_losses(residuals, np.sqrt(epistemic + factor * noise))
        return float(losses.sum() - np.log(factor) / 2)

    factor = max(float(np.mean(residuals**2 / noise)), _TINY)  # about right if epistemic is 0
    for width in _LOG_RANGES:
        factor = min(factor * np.exp(width * _GRID), key=loss)
    return factor
