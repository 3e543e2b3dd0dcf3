"""The `logits` output kind: class probabilities, and the measures of their uncertainty."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.uncertainty.classes import Classes, entropy
from edgeuq.uncertainty.curve import apply_curve, gaps_below_top, is_curve
from edgeuq.uncertainty.lazy import cached_property


def softmax(logits: Array) -> Array:
    """Over the last axis, in float64."""
    shifted = logits.astype(np.float64)
    shifted -= np.maximum.reduce(shifted, axis=-1, keepdims=True)
    np.exp(shifted, out=shifted)
    shifted /= np.add.reduce(shifted, axis=-1, keepdims=True)
    return shifted


class Logits(Classes):
    @staticmethod
    def measures(head: Head, calibrated: bool = False) -> tuple[str, ...]:
        spread = ("expected_entropy", "mutual_information", "dropout_entropy")
        return (
            "least_confidence",
            "entropy",
            *(spread if head.sampler != "none" else ()),
            "pl_variance",
            *(() if head.output.normalised else ("energy",)),
        )

    @staticmethod
    def accepts(calibrator: Array) -> bool:
        return is_curve(calibrator)

    @cached_property
    def sample_probabilities(self) -> Array:
        logits = self.draws.samples
        return softmax(logits if self.calibrator is None else apply_curve(logits, self.calibrator))

    @cached_property
    def probabilities(self) -> Array:
        samples = self.sample_probabilities
        mean: Array = np.add.reduce(samples, axis=1) / samples.shape[1]
        return mean

    @cached_property
    def expected_entropy(self) -> Array:
        mean: Array = entropy(self.sample_probabilities).mean(axis=1)
        return mean

    @cached_property
    def mutual_information(self) -> Array:
        difference: Array = np.maximum(self.entropy - self.expected_entropy, 0.0)
        return difference

    @cached_property
    def dropout_entropy(self) -> Array:
        rows, k, classes = self.draws.samples.shape
        cells = self.draws.samples.argmax(axis=2) + classes * np.arange(rows)[:, None]
        votes = np.bincount(cells.ravel(), minlength=rows * classes).reshape(rows, classes)
        return entropy(votes / k)

    @cached_property
    def pl_variance(self) -> Array:
        negated: Array = -self.draws.noise_free.astype(np.float64).var(axis=1)
        return negated

    @cached_property
    def energy(self) -> Array:
        logits = self.draws.samples
        energies = -logits.max(axis=2) - np.log(np.exp(-gaps_below_top(logits)).sum(axis=2))
        mean: Array = energies.mean(axis=1)
        return mean
