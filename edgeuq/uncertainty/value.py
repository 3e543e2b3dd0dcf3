"""The `value` output kind: one number a row, whose noise is unknown until it is calibrated."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.uncertainty.lazy import cached_property
from edgeuq.uncertainty.regression import Regression


class Value(Regression):
    @staticmethod
    def measures(head: Head, calibrated: bool = False) -> tuple[str, ...]:
        if calibrated:
            return Regression.measures(head)
        return ("std", "epistemic_std") if head.sampler != "none" else ()

    @cached_property
    def noise_variance(self) -> Array:
        """1, so that the calibrator's factor is the variance itself."""
        return np.ones(len(self.draws.samples))

    @cached_property
    def aleatoric_std(self) -> Array:
        return np.sqrt(self.noise_variance * (0 if self.calibrator is None else self.calibrator))
