"""Sums over probability distributions that several tasks and fits need."""

from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from edgeuq.arrays import Array

_QUANTILE = NormalDist().inv_cdf


def softmax(logits: Array) -> Array:
    """Over the last axis, in float64."""
    shifted = logits.astype(np.float64)
    shifted -= np.maximum.reduce(shifted, axis=-1, keepdims=True)
    np.exp(shifted, out=shifted)
    shifted /= np.add.reduce(shifted, axis=-1, keepdims=True)
    return shifted


def log_sigmoid(logits: Array) -> Array:
    logs: Array = np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))
    return logs


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(log_sigmoid(logits)))


def entropy(probabilities: Array) -> Array:
    """In nats, over the last axis."""
    terms = probabilities * np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))
    nats: Array = 0.0 - terms.sum(axis=-1)  # unlike negation, this never gives -0.0
    return nats


def normal_scores(levels: Iterable[float]) -> Array:
    return np.array([_QUANTILE(level) for level in levels])


def normal_strata(count: int) -> Array:
    """The middles of equally likely slices, scaled so that their variance is exactly 1."""
    middles = normal_scores((np.arange(count) + 0.5) / count)
    return np.asarray(middles / (middles.std() or 1.0))
