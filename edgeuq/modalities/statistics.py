"""Cheap statistics of a model's input, which show what its features are trained to ignore.

They are read from the input tensors, so a packed graph can compute them too; it mirrors this file
in `pack/novelty.py`. A novelty fit stores their ranges, so they are part of the format.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.mixes import GAP, LARGEST

ROUNDING = 1e-8  # of a signal's variance: any less roughness is only that of its numbers
SHORTEST_SIGNAL = 4
USUAL_TOKENS = 8.0  # added to a text's own, so that one word cannot make a large share


@dataclass(frozen=True, kw_only=True, eq=False)
class Reading:
    """One input as float32, with any scaling undone that differs within a channel."""

    input: str
    unscaling: tuple[Array, Array] | None = None  # a factor and a shift, in the shape of a row

    def values(self, feed: Mapping[str, Array]) -> Array:
        values: Array = np.maximum(feed[self.input], -LARGEST, dtype=np.float32)
        np.minimum(values, LARGEST, out=values)
        return values if self.unscaling is None else values * self.unscaling[0] + self.unscaling[1]


@dataclass(frozen=True, kw_only=True, eq=False)
class Signals(Reading):
    """Each channel's level, and the logs of its variance, its roughness and their ratio.

    Roughness is the mean square of the second differences: a picture's sharpness, or a sound's
    treble.
    """

    shape: tuple[int, int, int]  # of a row; one size may be -1
    axes: tuple[int, int, int] = (0, 1, 2)  # its channels, its lines, and the steps of a line
    floor: float  # a variance that counts as none

    @property
    def width(self) -> int:
        return 4 * self.shape[self.axes[0]]

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        values = self.values(feed)
        values = values.reshape(len(values), *self.shape).transpose(0, *(1 + n for n in self.axes))
        first = values[:, :, :1, :1]  # a constant channel less its mean need not be exactly 0
        moves = np.subtract(values, first, order="C")
        mean = moves.mean(axis=(2, 3), keepdims=True)
        steps = moves[..., 1:] - moves[..., :-1]
        variance = _mean_square(moves - mean) + self.floor
        roughness = _mean_square(steps[..., 1:] - steps[..., :-1]) + self.floor
        spread, rough = np.log(variance), np.log(roughness + ROUNDING * variance)
        return np.concatenate([(first + mean)[:, :, 0, 0], spread, rough, rough - spread], axis=1)


@dataclass(frozen=True, kw_only=True, eq=False)
class OwnValues(Reading):
    """Each number of a row, where each is a channel of its own. A missing one is `GAP`."""

    width: int

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        values = self.values(feed).reshape(-1, self.width)
        return np.fmax(values, GAP, out=values)


@dataclass(frozen=True, kw_only=True, eq=False)
class Repeats(Reading):
    """For each lag, the share of a flat row's numbers that equal the one so far before.

    A flat row may be a window whose channels follow each other or take turns.
    """

    width: int  # the lags, from 1
    tolerance: Array | float = 0.0  # for each number but the first `width`

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        values = self.values(feed)
        values = values.reshape(len(values), -1)
        earlier = np.stack([values[:, self.width - n : -n] for n in range(1, self.width + 1)], 1)
        is_equal = np.abs(earlier - values[:, None, self.width :]) <= self.tolerance
        return np.asarray(is_equal.mean(axis=2, dtype=np.float32))


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenShares:
    """The share of a text's tokens that are of each kind."""

    input: str
    # Bool [ids, 1 + kinds]: whether an id counts at all, then its kinds. The last is for any later.
    kinds: Array

    @property
    def width(self) -> int:
        return int(self.kinds.shape[1]) - 1

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        counts = self.kinds.take(feed[self.input], axis=0, mode="clip").sum(1, dtype=np.float32)
        return np.asarray(counts[:, 1:] / (counts[:, :1] + USUAL_TOKENS))


@dataclass(frozen=True)
class InputStatistics:
    """From a batch of the model's inputs to float32 [rows, width]."""

    groups: tuple[Signals | OwnValues | Repeats | TokenShares, ...]
    categories: tuple[int, ...] = ()  # the statistics that are codes
    is_mixed: bool = False  # whether they are a table's, with categories or gaps

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    @property
    def are_own_values(self) -> bool:
        return any(isinstance(group, OwnValues) for group in self.groups)

    def __call__(self, feed: Mapping[str, Array]) -> Array:
        found = [group(feed) for group in self.groups]
        if len(found) == 1:
            return found[0]
        rows = len(next(iter(feed.values())))
        return np.concatenate([np.zeros((rows, 0), np.float32), *found], axis=1)


def _mean_square(values: Array) -> Array:
    """Over the last two axes, of an array that it may overwrite."""
    return np.asarray(np.square(values, out=values).mean(axis=(2, 3)))
