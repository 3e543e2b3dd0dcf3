"""Which statistics suit a row of numbers, of which a bundle knows only the shape."""

import math
from collections.abc import Iterator

import numpy as np

from edgeuq.arrays import Array
from edgeuq.modalities.statistics import SHORTEST_SIGNAL, OwnValues, Repeats, Signals

_SHORTEST_FLAT_WINDOW = 32
_LAGS = 12  # the most channels that may take turns in a flat window
_NEARLY_SQUARE = 4  # within this ratio, either axis of a window could be time


def statistics_of(
    name: str, shape: tuple[int, ...], scaling: Array | None
) -> Iterator[Signals | OwnValues | Repeats]:
    """For one input. `shape` is a row's, and `scaling` is [2, values]: its mean and its std."""
    sizes, width = [size for size in shape if size > 1], math.prod(shape)
    if len(sizes) > 1 and max(sizes) >= SHORTEST_SIGNAL:
        shortest = sizes.index(min(sizes))
        is_unclear = (
            len(sizes) == 2 and SHORTEST_SIGNAL <= min(sizes) >= max(sizes) / _NEARLY_SQUARE
        )
        for axis in (0, 1) if is_unclear else (shortest,):
            folded = math.prod(sizes[:axis]), sizes[axis], math.prod(sizes[axis + 1 :])
            yield _channels(name, shape, folded, scaling)
        return
    yield OwnValues(input=name, width=width)
    if width < _SHORTEST_FLAT_WINDOW:
        return
    if scaling is None:
        yield Repeats(input=name, width=_LAGS)
        return
    mean, std = scaling.astype(np.float32)
    rounding = 1e-5 * np.abs(std) + 1e-6 * np.abs(mean)
    unscaling = std.reshape(shape), mean.reshape(shape)
    yield Repeats(input=name, width=_LAGS, unscaling=unscaling, tolerance=rounding[_LAGS:])


def _channels(
    name: str, shape: tuple[int, ...], folded: tuple[int, int, int], scaling: Array | None
) -> Signals:
    """The channels are the middle axis of `folded`, and the longer of the others is time."""
    axes = (1, 0, 2) if folded[2] >= folded[0] else (1, 2, 0)
    if scaling is None:
        return Signals(input=name, shape=folded, axes=axes, floor=1e-24)
    # Each step has a scaling of its own, under which a stuck channel would seem to move.
    mean, std = scaling.reshape(2, *folded)
    unit = np.abs(std).mean(axis=(0, 2), keepdims=True)
    factor, shift = (
        (each / unit).astype(np.float32).reshape(shape)
        for each in (std, mean - mean.mean(axis=(0, 2), keepdims=True))
    )
    return Signals(input=name, shape=folded, axes=axes, floor=1e-8, unscaling=(factor, shift))
