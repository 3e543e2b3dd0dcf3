"""Whole figures, from the parts that `calibrate` and the bench put together."""

from edgeuq.tasks.classification.metrics import log_losses
from edgeuq.uncertainty.metrics import BINS, binned_gap, confidence_bins


def negative_log_likelihood(probabilities, labels):
    return log_losses(probabilities, labels).mean()


def ece(probabilities, labels, equal_mass=False):
    confidence = probabilities.max(axis=1).astype(float)
    is_right = probabilities.argmax(axis=1) == labels
    return binned_gap(confidence_bins(confidence, BINS, equal_mass), is_right - confidence)
