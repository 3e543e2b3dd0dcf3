"""The `dirichlet` output kind. A sample holds the logs of a Dirichlet's concentrations.

Their softmax is the Dirichlet's mean, so they are logits, and their energy is minus the log of
its precision. A calibrator moves the mean and keeps the precision.
"""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.tasks.classification.results import Logits
from edgeuq.uncertainty.distributions import entropy
from edgeuq.uncertainty.summary import Output

_SHIFT = 10  # from here on, the digamma series below is good to 1e-12
_SMALLEST, _LARGEST_LOG = 1e-300, 600


def digamma_excess(x: Array) -> Array:
    """digamma(x + 1) - log(x), without the cancellation that would leave only noise at large x."""
    inverse = 1 / (x + _SHIFT)
    square = inverse * inverse
    series = square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    steps = (1 / (x[..., None] + np.arange(1, _SHIFT + 1))).sum(axis=-1)
    excess: Array = np.log1p(_SHIFT / x) + inverse / 2 - series - steps
    return excess


class Dirichlet(Logits):
    @staticmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        return ("least_confidence", "entropy", "expected_entropy", "mutual_information", "energy")

    @cached_property
    def _information_within(self) -> Array:
        """The mean over the samples of each Dirichlet's own mutual information."""
        means = self.sample_probabilities
        logs = np.logaddexp.reduce(self.draws.samples.astype(np.float64), axis=2, keepdims=True)
        precision = np.exp(logs.clip(-_LARGEST_LOG, _LARGEST_LOG))
        excess = digamma_excess(np.maximum(means * precision, _SMALLEST))
        within: Array = (means * (excess - digamma_excess(precision))).sum(axis=2).mean(axis=1)
        return within

    @cached_property
    def _entropy_of_means(self) -> Array:
        return np.asarray(entropy(self.sample_probabilities).mean(axis=1))

    @cached_property
    def expected_entropy(self) -> Array:
        return np.asarray(np.maximum(self._entropy_of_means - self._information_within, 0.0))

    def _information(self) -> Array:
        between = self.entropy - self._entropy_of_means
        return np.asarray(np.maximum(between + self._information_within, 0.0))
