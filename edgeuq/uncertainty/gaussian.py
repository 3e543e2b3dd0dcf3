"""The `gaussian` output kind. A sample holds a mean and the log of a variance."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.lazy import cached_property
from edgeuq.uncertainty.regression import Regression

_LARGEST_LOG = 300  # far outside the data, a head's log-variance grows without bound


class Gaussian(Regression):
    @cached_property
    def noise_variance(self) -> Array:
        logs = np.minimum(self.draws.samples[:, :, 1].astype(np.float64), _LARGEST_LOG)
        return np.asarray(np.exp(logs).mean(axis=1) * self.output.target_std**2)
