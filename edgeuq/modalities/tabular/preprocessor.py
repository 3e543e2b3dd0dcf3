"""Rows of numbers to a model's scaled input tensors, and the statistics that suit them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np

from edgeuq.arrays import Array, is_finite, sum_of_squares
from edgeuq.errors import BadRowError
from edgeuq.modalities.modality import ModelInput, Positions, Prepared, Preprocess
from edgeuq.modalities.statistics import (
    SHORTEST_SIGNAL,
    InputStatistics,
    OwnValues,
    Repeats,
    Signals,
)
from edgeuq.modalities.tabular.cells import Categories, CellRules
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.shapes import column_name, window_of
from edgeuq.modalities.tabular.values import flat_rows, number_rows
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
    categories: tuple[Categories, ...] = ()
    gaps: tuple[int, ...] = ()  # the positions of the columns in which a value may be missing
    channels: tuple[str, ...] = ()  # their names, for a model that takes windows of a recording


class NumberPreprocessor(TensorPreprocessor):
    """A model with several inputs takes them side by side, flattened, in one row.

    An array of numbers is taken to hold codes already, so only `number_rows` reads categories.
    """

    def __init__(self, settings: NumberSettings, inputs: Sequence[ModelInput]) -> None:
        super().__init__(inputs)
        self._scaling = (np.array(settings.mean), np.array(settings.std)) if settings.mean else None
        self._layout = []
        self._width = 0
        for item in inputs:
            shape = tuple(int(size) for size in item.shape[1:])
            columns = slice(self._width, self._width + math.prod(shape))
            self._layout.append((item.name, columns, (-1, *shape), np.dtype(item.dtype)))
            self._width = columns.stop
        kinds = [np.full(c.stop - c.start, dtype.kind != "f") for _, c, _, dtype in self._layout]
        self._is_whole = np.concatenate(kinds) if any(map(np.any, kinds)) else None
        self.row_shape = self._layout[0][2][1:] if len(inputs) == 1 else (self._width,)
        cells = CellRules(settings.categories, frozenset(settings.gaps))
        is_flat = settings.features or cells or len(inputs) > 1
        window = (
            None
            if is_flat and len(self.row_shape) < 2
            else window_of(self.row_shape, settings.channels)
        )
        self.reader = NumberReader(self.row_shape, settings.features, cells, window)
        are_columns = {(item.dtype, item.shape[1:]) for item in inputs} == {("float32", (1,))}
        self._one_each = [item.name for item in inputs] if are_columns else []
        is_plain = len(inputs) == 1 and inputs[0].dtype == "float32" and self.row_shape
        self.unscaled_form = (
            (np.dtype(np.float32), self.row_shape) if is_plain and not settings.mean else None
        )

    @cached_property
    def statistics(self) -> InputStatistics:
        if cells := self.reader.cells:
            own = (OwnValues(input=n, width=c.stop - c.start) for n, c, _, _ in self._layout)
            return InputStatistics(
                tuple(own), tuple(each.column for each in cells.categories), True
            )
        scaling = None if self._scaling is None else np.array(self._scaling)
        groups = (
            statistics_of(name, shape[1:], None if scaling is None else scaling[:, columns])
            for name, columns, shape, _ in self._layout
        )
        return InputStatistics(tuple(chain.from_iterable(groups)))

    def __call__(self, rows: Any) -> Prepared:
        # Converting rows that already are the model's input would take much of a small one's time.
        is_input = type(rows) is np.ndarray and (rows.dtype, rows.shape[1:]) == self.unscaled_form
        if is_input and is_finite(rows):
            name = self._layout[0][0]
            return Prepared(len(rows), lambda chosen: {name: rows[chosen]})
        is_coded = type(rows) is np.ndarray and rows.dtype.kind in "fiub"
        table = flat_rows(rows, self.row_shape) if is_coded else number_rows(rows, self.reader)
        if self._scaling is not None:
            table = table - self._scaling[0]
            table /= self._scaling[1]
        if not sum_of_squares(table) < _FLOAT32_MAX:
            filled = self.reader.cells.with_gaps_filled(table)
            self._refuse(~(np.abs(filled) <= _FLOAT32_MAX), "is not a finite 32-bit number")
        if self._is_whole is not None:
            self._refuse((table % 1 != 0) & self._is_whole, "must be a whole number")

        def feed(chosen: Positions) -> dict[str, Array]:
            if self._one_each:  # an input for each column, as a pipeline has
                columns = table[chosen].T.astype(np.float32, order="C")
                return dict(zip(self._one_each, columns[:, :, None], strict=True))
            return {
                name: table[chosen, own].astype(dtype, order="C").reshape(shape)
                for name, own, shape, dtype in self._layout
            }

        return Prepared(len(table), feed)

    def made_up(
        self, rows: int, tokens: int, rng: "np.random.Generator", positive: bool = False
    ) -> Prepared:
        prepared = super().made_up(rows, tokens, rng, positive)
        if not self.reader.cells:
            return prepared
        return self(self.reader.cells.made_up_in(self.unscaled(prepared.feed(slice(None))), rng))

    def unscaled(self, feed: Mapping[str, Array]) -> Array:
        """The rows that give these inputs."""
        table = np.hstack([each.reshape(len(each), -1) for each in feed.values()], dtype=np.float64)
        return table if self._scaling is None else table * self._scaling[1] + self._scaling[0]

    def _refuse(self, bad: Array, fault: str) -> None:
        if bad.any():
            row, column = divmod(int(bad.argmax()), self._width)
            name = column_name(self.reader, column)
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
