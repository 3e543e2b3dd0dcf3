"""Rows of numbers to a model's scaled input tensors, and the statistics that suit them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError
from edgeuq.modalities.modality import ModelInput, Positions, Prepared, Preprocess
from edgeuq.modalities.statistics import (
    SHORTEST_SIGNAL,
    InputStatistics,
    OwnValues,
    Repeats,
    Signals,
)
from edgeuq.modalities.tabular.values import number_rows
from edgeuq.modalities.tensors import TensorPreprocessor

_FLOAT32_MAX = float(np.finfo(np.float32).max)

_SHORTEST_FLAT_WINDOW = 32
_LAGS = 12  # the most channels that may take turns in a flat window
_NEARLY_SQUARE = 4  # within this ratio, either axis of a window could be time


@dataclass(frozen=True, kw_only=True)
class NumberSettings(Preprocess):
    kind: Literal["numbers"] = "numbers"
    features: tuple[str, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


class NumberPreprocessor(TensorPreprocessor):
    """A model with several inputs takes them side by side, flattened, in one row."""

    def __init__(self, settings: NumberSettings, inputs: Sequence[ModelInput]) -> None:
        super().__init__(inputs)
        self._features = list(settings.features)
        self._scaling = (np.array(settings.mean), np.array(settings.std)) if settings.mean else None
        self._layout = []
        self._width = 0
        for item in inputs:
            shape = tuple(int(size) for size in item.shape[1:])
            columns = slice(self._width, self._width + math.prod(shape))
            self._layout.append((item.name, columns, (-1, *shape), np.dtype(item.dtype)))
            self._width = columns.stop
        self._whole_columns = [c for _, c, _, dtype in self._layout if dtype.kind != "f"]
        self.row_shape = self._layout[0][2][1:] if len(inputs) == 1 else (self._width,)
        is_plain = len(inputs) == 1 and inputs[0].dtype == "float32" and self.row_shape
        self._unscaled_form = (
            (np.dtype(np.float32), self.row_shape) if is_plain and not settings.mean else None
        )

    @cached_property
    def statistics(self) -> InputStatistics:
        scaling = None if self._scaling is None else np.array(self._scaling)
        groups = (
            statistics_of(name, shape[1:], None if scaling is None else scaling[:, columns])
            for name, columns, shape, _ in self._layout
        )
        return InputStatistics(tuple(chain.from_iterable(groups)))

    def __call__(self, rows: Any) -> Prepared:
        # Converting rows that already are the model's input would take much of a small one's time.
        is_input = type(rows) is np.ndarray and (rows.dtype, rows.shape[1:]) == self._unscaled_form
        if is_input and math.isfinite(np.vdot(rows, rows)):
            name = self._layout[0][0]
            return Prepared(len(rows), lambda chosen: {name: rows[chosen]})
        table = number_rows(rows, self.row_shape, self._features)
        if self._scaling is not None:
            table = table - self._scaling[0]
            table /= self._scaling[1]
        # One dot product screens for NaN, infinity and overflow at once.
        if not np.vdot(table, table) < _FLOAT32_MAX:
            self._refuse(~(np.abs(table) <= _FLOAT32_MAX), "is not a finite 32-bit number")
        for columns in self._whole_columns:
            fractional = np.zeros(table.shape, bool)
            fractional[:, columns] = table[:, columns] % 1 != 0
            self._refuse(fractional, "must be a whole number")

        def feed(chosen: Positions) -> dict[str, Array]:
            return {
                name: table[chosen, columns].astype(dtype, order="C").reshape(shape)
                for name, columns, shape, dtype in self._layout
            }

        return Prepared(len(table), feed)

    def _refuse(self, bad: Array, fault: str) -> None:
        if bad.any():
            row, column = divmod(int(bad.argmax()), self._width)
            name = repr(self._features[column]) if self._features else column + 1
            raise BadRowError(row, f"the value in column {name} {fault}. Correct it.")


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
