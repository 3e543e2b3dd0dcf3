"""Sums over probability distributions that several tasks and fits need."""

import functools
from collections.abc import Iterable
from statistics import NormalDist

import numpy as np

from edgeuq.arrays import Array

_QUANTILE = NormalDist().inv_cdf
_SAFE_SQUARES = 600.0**2  # within this sum of squares, float64 holds every logit's exponential


def as_float64(values: Array) -> Array:
    """A copy, laid out along its rows if those outnumber the last axis.

    NumPy pays for each stretch that it reduces, and a few classes make many short ones.
    """
    return values.astype(np.float64, order="F" if len(values) > 4 * values.shape[-1] else "K")


def softmax(logits: Array) -> Array:
    """Over the last axis, in float64."""
    shifted = as_float64(logits)
    shifted -= np.maximum.reduce(shifted, axis=-1, keepdims=True)
    np.exp(shifted, out=shifted)
    shifted /= np.add.reduce(shifted, axis=-1, keepdims=True)
    return shifted


def quick_mean_softmax(logits: Array) -> Array | None:
    """From one row's [1, samples, classes] to [1, classes], or None if the logits are too large.

    For so few numbers, NumPy's calls cost far more than its arithmetic, and reductions most.
    """
    if not float(np.vdot(logits, logits)) < _SAFE_SQUARES:
        return None
    powers = np.exp(logits[0].astype(np.float64))
    weights = np.reciprocal(powers.dot(_weights(*powers.shape)))
    # A matrix product would round equal classes apart, and so break their tie.
    mean: Array = np.vecdot(powers.T, weights)
    return mean[None]


@functools.lru_cache(8)
def _weights(samples: int, classes: int) -> Array:
    return np.full(classes, float(samples))


def log_sigmoid(logits: Array) -> Array:
    logs: Array = np.minimum(logits, 0) - np.log1p(np.exp(-np.abs(logits)))
    return logs


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(log_sigmoid(logits)))


def entropy(probabilities: Array) -> Array:
    """In nats, over the last axis."""
    terms = np.maximum(probabilities, np.finfo(np.float64).tiny)
    np.log(terms, out=terms)
    terms *= probabilities
    nats: Array = 0.0 - terms.sum(axis=-1)  # unlike negation, this never gives -0.0
    return nats


def normal_scores(levels: Iterable[float]) -> Array:
    return np.array([_QUANTILE(level) for level in levels])


def normal_strata(count: int) -> Array:
    """The middles of equally likely slices, scaled so that their variance is exactly 1."""
    middles = normal_scores((np.arange(count) + 0.5) / count)
    return np.asarray(middles / (middles.std() or 1.0))
