"""The `multi-label` output kind: a sample holds a logit for each label, which stands alone.

The calibrator is [2, labels]: a scale and a bias on the logit of each label's mean probability.
Applied to each sample instead, a scale could tip a label whose samples lie on both sides of 0.
"""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.distributions import entropy, log_sigmoid, sigmoid
from edgeuq.uncertainty.summary import PREDICTED, Output, Summary


class LabelLogits(Summary):
    answers = ("prediction", "confidence", "probabilities")

    @staticmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        spread = ("expected_entropy", "mutual_information", "dropout_entropy")
        return ("least_confidence", "entropy", *(spread if sampled else ()))

    @cached_property
    def raw_logits(self) -> Array:
        """Of the mean over the samples of each label's probability: [rows, labels]."""
        if self._samples.shape[1] == 1:
            return self._samples[:, 0]
        present, absent = (
            np.logaddexp.reduce(log_sigmoid(side * self._samples), axis=1) for side in (1, -1)
        )
        return np.asarray(present - absent)

    @cached_property
    def logits(self) -> Array:
        return self._calibrated(self.raw_logits)

    @cached_property
    def probabilities(self) -> Array:
        return sigmoid(self.logits)

    @cached_property
    def prediction(self) -> Array:
        return (self.raw_logits if self.keeps_prediction else self.logits) > 0

    @cached_property
    def confidence(self) -> Array:
        return np.asarray(np.exp(self._log_confidence))

    @cached_property
    def least_confidence(self) -> Array:
        return np.asarray(0.0 - np.expm1(self._log_confidence))

    @cached_property
    def entropy(self) -> Array:
        return _entropy(self.logits)

    @cached_property
    def expected_entropy(self) -> Array:
        return np.asarray(_entropy(self._calibrated(self._samples)).mean(axis=1))

    @cached_property
    def mutual_information(self) -> Array:
        """Of the model's own samples: a scale shrinks it unevenly, and spoils it as a ranking."""
        within = _entropy(self._samples).mean(axis=1)
        return np.asarray(np.maximum(_entropy(self.raw_logits) - within, 0.0))

    @cached_property
    def dropout_entropy(self) -> Array:
        votes = (self._samples > 0).mean(axis=1)
        return np.asarray(entropy(votes) + entropy(1 - votes))

    @property
    def passed_over(self) -> Array:
        return np.where(self.prediction, PREDICTED, self.probabilities)

    def mistakes(self, truth: Array) -> Array:
        return np.asarray((self.prediction != truth).any(axis=1))

    def nonconformity(self, truth: Array, rule: str) -> Array:
        """Minus the logit of each true label, laid out as `true_labels` gives them."""
        return -np.take_along_axis(self.logits, true_labels(truth), axis=1)

    def covering(self, cover: Cover) -> dict[str, Array]:
        members = -self.logits <= cover.limits
        return {"set": members | self.prediction if cover.keep_top else members}

    @cached_property
    def _samples(self) -> Array:
        return self.draws.samples.astype(np.float64)

    @cached_property
    def _log_confidence(self) -> Array:
        """The chance that every label is right, if they are independent."""
        leads = np.where(self.prediction, self.logits, -self.logits)
        return np.asarray(log_sigmoid(leads).sum(axis=1))

    def _calibrated(self, logits: Array) -> Array:
        return (
            logits if self.calibrator is None else logits * self.calibrator[0] + self.calibrator[1]
        )


def true_labels(truth: Array) -> Array:
    """From bool [rows, labels] to each row's indices, filled up with -1 to the longest list."""
    longest = max(int(truth.sum(axis=1).max()), 1)
    first = np.argsort(~truth, axis=1, kind="stable")[:, :longest]
    return np.where(np.take_along_axis(truth, first, axis=1), first, -1)


def _entropy(logits: Array) -> Array:
    """In nats, summed over the labels."""
    sizes = np.abs(logits)
    return np.asarray((sizes * sigmoid(-sizes) - log_sigmoid(sizes)).sum(axis=-1))
