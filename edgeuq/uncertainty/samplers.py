"""Samplers: what fills a head's noise inputs, one draw after another.

The first draw is always free of noise. It gives the outputs with dropout off, which some
measures and the views need, in the same call as the K samples.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.limits import MAX_SAMPLES
from edgeuq.spelling import option
from edgeuq.uncertainty.distributions import normal_strata
from edgeuq.uncertainty.keyed import uniform, unit_keys


@dataclass(frozen=True, kw_only=True)
class Noise:
    """An input of a head that the sampler fills, as [draws, *shape]."""

    input: str
    key: str  # seeds the draws; a dropout site's name
    shape: tuple[int | Literal["tokens"], ...]
    rate: float = 0.0
    spare_tokens: int = 0  # how far a "tokens" axis may exceed the text, as after a convolution

    def sizes(self, tokens: int) -> tuple[int, ...]:
        return tuple(tokens + self.spare_tokens if n == "tokens" else n for n in self.shape)


@dataclass(frozen=True)
class Sampling:
    """The options that decide a head's samples."""

    method: str = "softmax"
    k: int = 20
    seed: int = 0
    dropout_rate: float | None = None  # None keeps each site's trained rate
    masks: str = "stratified"
    early_exit: bool = False  # set by the engine that runs in stages

    def __post_init__(self) -> None:
        if self.method == "plain":
            object.__setattr__(self, "method", "softmax")
        if not isinstance(self.k, Integral) or not 1 <= self.k <= MAX_SAMPLES:
            raise OptionError(
                f"{option('--k')} is the number of samples: a whole number from 1 to "
                f"{MAX_SAMPLES:,}, not {self.k!r}. 20 suits most uses."
            )
        if not isinstance(self.seed, Integral):
            raise OptionError(f"{option('--seed')} must be a whole number, not {self.seed!r}.")
        if self.masks not in _MASKS:
            raise OptionError(f"masks must be {' or '.join(_MASKS)}, not {self.masks!r}.")
        rate = self.dropout_rate
        if rate is not None and not (isinstance(rate, Real) and 0 < rate < 1):
            raise OptionError(
                f"{option('--dropout-rate')} must lie above 0 and below 1, not {rate!r}. For a "
                f"pass without dropout, use {option('--method', 'softmax')}."
            )


def stratified_keeps(keys: Array, rate: float, k: int) -> Iterator[Array]:
    """K boolean masks, in which each unit is dropped `rate * k` times, rounded at random.

    Dropping with probability (drops left) / (masks left) shuffles each unit's drops uniformly,
    and holds one mask in memory at a time.
    """
    drops_left = np.floor(rate * k + uniform(keys, 0))
    for step in range(k):
        dropped = uniform(keys, step + 1) * (k - step) < drops_left
        drops_left -= dropped
        yield ~dropped


def independent_keeps(keys: Array, rate: float, k: int) -> Iterator[Array]:
    """K boolean masks, each drawn by itself, as a framework's dropout does."""
    for step in range(k):
        yield uniform(keys, step + 1) >= rate


_MASKS = {"stratified": stratified_keeps, "independent": independent_keeps}


def _no_noise(noise: Noise, shape: tuple[int, ...], sampling: Sampling) -> Iterator[Array]:
    yield np.ones(shape, np.float32)


def _dropout(noise: Noise, shape: tuple[int, ...], sampling: Sampling) -> Iterator[Array]:
    yield np.ones(shape, np.float32)
    rate = sampling.dropout_rate or noise.rate
    keys = unit_keys(sampling.seed, noise.key, shape)
    for kept in _MASKS[sampling.masks](keys, rate, sampling.k):
        yield kept.reshape(shape) * np.float32(1 / (1 - rate))


def _normal(noise: Noise, shape: tuple[int, ...], sampling: Sampling) -> Iterator[Array]:
    """Each unit takes the same K values, of mean 0 and variance 1, in an order of its own."""
    yield np.zeros(shape, np.float32)
    orders = np.argsort(unit_keys(sampling.seed, noise.key, (*shape, sampling.k)))
    yield from np.moveaxis(normal_strata(sampling.k).astype(np.float32)[orders], -1, 0)


@dataclass(frozen=True)
class Sampler:
    draws: Callable[[Noise, tuple[int, ...], Sampling], Iterator[Array]]
    random: bool  # whether K draws follow the noise-free one


SAMPLERS = {
    "none": Sampler(_no_noise, random=False),
    "dropout": Sampler(_dropout, random=True),
    "normal": Sampler(_normal, random=True),
    "members": Sampler(_no_noise, random=False),
}
