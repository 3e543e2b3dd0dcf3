"""The `logits` output kind: class probabilities, and the measures of their uncertainty."""

from functools import cached_property

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.uncertainty.summary import Summary


def softmax(logits: Array) -> Array:
    """Over the last axis, in float64."""
    shifted = logits.astype(np.float64)
    shifted -= np.maximum.reduce(shifted, axis=-1, keepdims=True)
    np.exp(shifted, out=shifted)
    shifted /= np.add.reduce(shifted, axis=-1, keepdims=True)
    return shifted


def entropy(probabilities: Array) -> Array:
    """In nats, over the last axis."""
    terms = probabilities * np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    nats: Array = 0.0 - terms.sum(axis=-1)  # unlike negation, this never gives -0.0
    return nats


class Logits(Summary):
    task = "classification"
    answers = ("prediction", "confidence", "probabilities")

    @staticmethod
    def measures(head: Head) -> tuple[str, ...]:
        spread = ("expected_entropy", "mutual_information", "dropout_entropy")
        return (
            "least_confidence",
            "entropy",
            *(spread if head.sampler != "none" else ()),
            "pl_variance",
            *(() if head.output.normalised else ("energy",)),
        )

    @cached_property
    def sample_probabilities(self) -> Array:
        return softmax(self.draws.samples)

    @cached_property
    def probabilities(self) -> Array:
        samples = self.sample_probabilities
        mean: Array = np.add.reduce(samples, axis=1) / samples.shape[1]
        return mean

    @cached_property
    def predicted_class(self) -> Array:
        return self.probabilities.argmax(axis=1)

    @cached_property
    def prediction(self) -> Array:
        return self.labels.take(self.predicted_class)

    @cached_property
    def confidence(self) -> Array:
        return self.probabilities.max(axis=1)

    @cached_property
    def least_confidence(self) -> Array:
        # The sum of the other classes: 1 - max would round to 0 for every confident row.
        ascending = self.probabilities.copy()
        ascending.sort(axis=1)
        others: Array = np.add.reduce(ascending[:, :-1], axis=1)
        return others

    @cached_property
    def entropy(self) -> Array:
        return entropy(self.probabilities)

    @cached_property
    def expected_entropy(self) -> Array:
        return entropy(self.sample_probabilities).mean(axis=1)

    @cached_property
    def mutual_information(self) -> Array:
        return np.maximum(self.entropy - self.expected_entropy, 0.0)

    @cached_property
    def dropout_entropy(self) -> Array:
        rows, k, classes = self.draws.samples.shape
        cells = self.draws.samples.argmax(axis=2) + classes * np.arange(rows)[:, None]
        votes = np.bincount(cells.ravel(), minlength=rows * classes).reshape(rows, classes)
        return entropy(votes / k)

    @cached_property
    def pl_variance(self) -> Array:
        return -self.draws.noise_free.astype(np.float64).var(axis=1)

    @cached_property
    def energy(self) -> Array:
        # log-sum-exp is the top logit less the log of its probability, which is already known.
        top = self.draws.samples.max(axis=2)
        energies: Array = np.log(self.sample_probabilities.max(axis=2)) - top
        return energies.mean(axis=1)
