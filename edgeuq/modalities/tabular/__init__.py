"""A row is a table's columns, a sensor's window, or any tensor of one shape."""

import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edgeuq.backports import cached_property
from edgeuq.modalities.modality import Lengths, Locate, ModelInput
from edgeuq.modalities.tabular.preprocessor import NumberPreprocessor, NumberSettings
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.shapes import window_of
from edgeuq.modalities.tabular.values import number_rows
from edgeuq.modalities.tensors import made_up_shape, row_width, tensor_faults
from edgeuq.tables import Inputs, ReadOptions
from edgeuq.tables.table import show_some

__all__ = ["NumberSettings", "Tabular"]


@dataclass(frozen=True)
class Tabular:
    settings: NumberSettings
    inputs: Sequence[ModelInput]

    suffixes: ClassVar[Mapping[str, str]] = {".npy": "npy", ".npz": "npy"}
    own_options: ClassVar[Collection[str]] = ()
    rows_at_once: ClassVar[int] = sys.maxsize
    rows_per_parcel: ClassVar[int] = sys.maxsize

    @property
    def reader(self) -> NumberReader:
        return self._scaler.reader

    @property
    def lengths(self) -> Lengths:
        return Lengths()

    @property
    def files(self) -> dict[str, str]:
        return {}

    def faults(self) -> Iterator[str]:
        yield from tensor_faults(self.inputs, "numbers")
        settings, width = self.settings, row_width(self.inputs)
        lengths = {len(settings.features), len(settings.mean), len(settings.std)}
        if not lengths <= {0, width} or len(settings.mean) != len(settings.std):
            yield f"its feature names and scaling do not cover its {width} inputs"
        if settings.channels and not (
            len(self.inputs) == 1
            and window_of(list(map(int, self.inputs[0].shape[1:])), settings.channels)
        ):
            yield "its channels are not those of its input"
        if 0 in settings.std:
            yield "it scales a feature by 0"
        columns = [each.column for each in settings.categories]
        if len(set(columns)) < len(columns) or not {*columns, *settings.gaps} <= {*range(width)}:
            yield "its categories or its gaps are in columns that it does not have"
        for each in settings.categories:
            if not 0 < len(each.names) == len(each.codes) or each.unseen in each.codes:
                yield f"it does not have one code for each category of column {each.column + 1}"

    def describe(self) -> str:
        settings, width = self.settings, row_width(self.inputs)
        names = f" ({show_some(settings.features)})" if settings.features else ""
        parts = [f"{width:,} {'columns' if settings.categories else 'numbers'}{names}"]
        if settings.channels and (window := self.reader.window):
            parts = [f"a window of {window.length:,} samples of {show_some(settings.channels)}"]
        if settings.categories:
            parts.append(f"categories in {len(settings.categories):,}")
        if settings.gaps:
            gaps = [settings.features[at] if names else str(at + 1) for at in settings.gaps]
            parts.append(f"gaps are taken in {'all' if len(gaps) == width else show_some(gaps)}")
        return "; ".join([*parts, "scaled as stored" if settings.mean else "no scaling is stored"])

    def rows(self, values: Any, options: ReadOptions) -> Inputs:
        return number_rows(values, self._scaler.reader, options)

    def made_up_rows(self, rng: "np.random.Generator") -> Inputs:
        # Inputs that are whole numbers may index a table, where only 0 is sure to be in range.
        is_real = all(item.dtype.startswith("float") for item in self.inputs)
        rows = rng.normal(size=made_up_shape((row_width(self.inputs),))) * is_real
        rows = rows * self.settings.std + self.settings.mean if self.settings.mean else rows
        return self.reader.cells.made_up_in(rows, rng)

    def preprocessor(self, locate: Locate) -> NumberPreprocessor:
        return self._scaler

    @cached_property
    def _scaler(self) -> NumberPreprocessor:
        return NumberPreprocessor(self.settings, self.inputs)
