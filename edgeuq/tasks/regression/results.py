"""What follows from each sample's centre and noise, whichever output kind gives them.

Everything is in the target's units. The calibrator is a factor on each target's noise variance.
With several targets, every array has them as a last axis more.
"""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.distributions import normal_scores
from edgeuq.uncertainty.summary import Output, Summary

# In units of the target's stored scale. Rows that claim no spread get intervals of one width.
_LEAST_REACH = 1e-9
_LARGEST_LOG = 300  # far outside the data, a head's log-variance grows without bound
_ONE_STD_BELOW = 0.15865525393145707


class Distribution(Summary):
    answers: tuple[str, ...] = ("prediction",)

    @staticmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        return ("std", "aleatoric_std", *(("epistemic_std",) if sampled else ()))

    def in_target_units(self, outputs: Array) -> Array:
        output = self.output
        return np.asarray(outputs.astype(np.float64) * output.target_std + output.target_mean)

    @cached_property
    def centres(self) -> Array:
        """What each sample predicts: [rows, K]."""
        return self.in_target_units(self.draws.samples[:, :, 0])

    @property
    @abstractmethod
    def noise_variance(self) -> Array:
        """Before calibration, averaged over the samples: [rows]."""

    @cached_property
    def prediction(self) -> Array:
        return np.asarray(np.add.reduce(self.centres, axis=1) / self.centres.shape[1])

    @cached_property
    def epistemic_std(self) -> Array:
        return np.asarray(self.centres.std(axis=1))

    @cached_property
    def aleatoric_std(self) -> Array:
        factor = 1.0 if self.calibrator is None else self.calibrator[0]
        return np.asarray(np.sqrt(factor * self.noise_variance))

    @cached_property
    def std(self) -> Array:
        return np.asarray(np.hypot(self.aleatoric_std, self.epistemic_std))

    def standard_quantiles(self, levels: Sequence[float]) -> Array:
        """How many `std` each level's quantile lies above the prediction."""
        return normal_scores(levels)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """Of the predicted distribution: [rows, levels]."""
        offsets = self.std[..., None] * self.standard_quantiles(levels)
        return np.asarray(self.prediction[..., None] + offsets)

    @property
    def interval_levels(self) -> tuple[float, float]:
        """The quantiles that bound the interval which conformal prediction stretches."""
        return _ONE_STD_BELOW, 1 - _ONE_STD_BELOW

    def mistakes(self, truth: Array) -> Array:
        return np.zeros(len(truth), bool)

    def nonconformity(self, truth: Array, rule: str) -> Array:
        """The factor by which the row's intervals must stretch to reach all of its targets."""
        below, above = self._reach
        residuals = truth - self.prediction
        stretches = np.maximum(-residuals / below, residuals / above)
        return np.asarray(stretches.max(axis=1) if stretches.ndim > 1 else stretches)

    @property
    def spans(self) -> Array:
        spans: Array = np.add(*self._reach)
        return spans if spans.ndim > 1 else spans[:, None]

    def covering(self, cover: Cover) -> dict[str, Array]:
        below, above = self._reach
        centre = self.prediction
        return {"lower": centre - cover.limits * below, "upper": centre + cover.limits * above}

    @cached_property
    def _reach(self) -> tuple[Array, Array]:
        sides = np.abs(self.standard_quantiles(self.interval_levels)).T
        least = np.multiply(_LEAST_REACH, self.output.target_std)
        return np.maximum(self.std * sides[0], least), np.maximum(self.std * sides[1], least)


class Value(Distribution):
    """One number for each target, whose noise is unknown until it is calibrated."""

    @cached_property
    def centres(self) -> Array:
        samples = self.draws.samples
        return self.in_target_units(samples if self.output.width > 1 else samples[:, :, 0])

    @staticmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        if calibrated:
            return Distribution.measures(output, sampled, calibrated)
        return ("std", "epistemic_std") if sampled else ()

    @cached_property
    def noise_variance(self) -> Array:
        """1, so that the calibrator's factor is the variance itself."""
        return np.ones_like(self.prediction)

    @cached_property
    def aleatoric_std(self) -> Array:
        return np.sqrt(self.noise_variance * (0 if self.calibrator is None else self.calibrator))


class Gaussian(Distribution):
    """A sample holds a mean and the log of a variance."""

    @cached_property
    def noise_variance(self) -> Array:
        logs = np.minimum(self.draws.samples[:, :, 1].astype(np.float64), _LARGEST_LOG)
        return np.asarray(np.exp(logs).mean(axis=1) * np.square(self.output.target_std))
