"""Rows as Python values: those whose parts have names, and bad ones that can be skipped."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Protocol

import numpy as np

from edgeuq.errors import BadRowError, BadRowsError, RowError
from edgeuq.spelling import offering
from edgeuq.tables import Inputs, ReadOptions
from edgeuq.tables.columns import fold
from edgeuq.tables.reader import RowReader
from edgeuq.tables.table import Table, show_all

_SCALARS = (str, bytes, bytearray, os.PathLike)


class SomeRowsBad(BadRowsError):
    """It also holds the good rows."""

    def __init__(self, reasons: Mapping[int, str], good: Inputs) -> None:
        super().__init__(reasons)
        self.good = good


def each_checked(rows: Iterable[Any], check: Callable[[int, Any], Any]) -> list[Any]:
    """What `check` makes of each position and row. It refuses one with a `BadRowError`."""
    good: list[Any] = []
    reasons: dict[int, str] = {}
    for position, row in enumerate(rows):
        try:
            good.append(check(position, row))
        except BadRowError as error:
            reasons[position] = error.reason
    if reasons:
        raise SomeRowsBad(reasons, good)
    return good


class _ColumnReader(RowReader, Protocol):
    def known_names(self, options: ReadOptions) -> set[str]: ...


@dataclass(frozen=True)
class Named:
    """Columns of equal length. Each is taken only when asked for, since a frame may be wide."""

    keys: Sequence[Any]
    source: Any  # gives a key's column
    is_one_row: bool = False  # then it gives that key's one cell

    @property
    def names(self) -> list[str]:
        return [str(key) for key in self.keys]

    def column(self, at: int) -> Any:
        """A list or an array."""
        source = self.source
        if hasattr(source, "iloc"):  # by position, since pandas lets names repeat
            cells = source.iloc[at] if self.is_one_row else source.iloc[:, at]
        else:
            cells = source[self.keys[at]]
        if self.is_one_row:
            return [cells]
        if hasattr(cells, "to_pylist"):  # Arrow
            return cells.to_pylist()
        return cells.to_numpy() if hasattr(cells, "to_numpy") else cells

    def input_places(self, reader: RowReader, options: ReadOptions) -> list[int]:
        """The columns that the reader would take from a file with these names."""
        if not self.keys:
            raise RowError(f"The rows have no columns. Pass a column of {reader.noun} input.")
        with offering(()):  # `Predictor.score` takes no options of reading
            table = Table(self.names, len(self.keys), iter(()))
            return reader.columns(table, options, False).inputs


def as_named(values: Any, known: Collection[str] | None) -> Named | None:
    """None where the parts have no names.

    The index of a Series may name the cells of a row, or the rows of a column, and a named tuple
    may be just a pair. Those count as named only by a name in `known`, or by any if it is None.
    """
    if isinstance(values, np.ndarray | np.void):
        fields = values.dtype.names
        return Named(fields, np.atleast_1d(values)) if fields else None
    if isinstance(values, Mapping):
        return _of_mapping(values)
    if (keys := getattr(values, "column_names", getattr(values, "columns", None))) is not None:
        keys = keys.tolist() if hasattr(keys, "tolist") else keys  # pandas iterates slowly
        return Named(list(keys), values) if isinstance(keys, Iterable) else None
    if (row := _as_row(values, known)) is not None:
        return Named(list(values.index) if hasattr(values, "iloc") else list(row), row, True)
    if hasattr(values, "iloc") and values.dtype == object:
        values = values.tolist()
    if not isinstance(values, list | tuple):
        return None
    first = next((row for row in values if row is not None), None)
    if _as_row(first, known) is None:
        return None
    rows = [_as_row(row, None) for row in values]
    rows = [{} if row is None else dict(row) for row in rows]
    keys = list(dict.fromkeys(chain.from_iterable(rows)))
    return Named(keys, {key: [row.get(key) for row in rows] for key in keys})


def listed(values: Any, takes: str) -> Any:
    """Values that can be gone through twice. `takes` says what to pass instead of others."""
    is_bytes = isinstance(values, bytes | bytearray | memoryview)
    if values is None or is_bytes or hasattr(values, "readline"):
        found = "None" if values is None else "bytes" if is_bytes else "an open file"
        raise RowError(f"This model does not take {found}. Pass {takes}.")
    if hasattr(values, "to_pylist") and not hasattr(values, "column_names"):
        return values.to_pylist()
    return list(values) if hasattr(values, "__next__") else values


def holds_rows(values: Any) -> bool:
    if isinstance(values, np.generic):
        return bool(values.dtype.names)
    return isinstance(values, Iterable) or hasattr(values, "__getitem__")


def one_column_rows(
    values: Any, reader: _ColumnReader, options: ReadOptions, check: Callable[[int, Any], Any]
) -> list[Any]:
    """The rows of `values`, or of its column that the reader chooses, as `check` makes them."""
    if named := as_named(values, reader.known_names(options)):
        first, *others = map(named.column, named.input_places(reader, options))
        values = zip(first, *others, strict=True) if others else first
    return each_checked(values, check)


def _as_row(value: Any, known: Collection[str] | None) -> Any:
    """What gives the cells of one row by their names, or None."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        names, row = value._fields, dict(zip(value._fields, value, strict=True))
    elif hasattr(value, "iloc") and value.ndim == 1:
        names, row = value.index, value
        if known is not None and isinstance(value.name, str) and fold(value.name) in known:
            return None  # a frame's column
    else:
        return None
    texts = (name for name in names if isinstance(name, str))
    return row if any(known is None or fold(name) in known for name in texts) else None


def _of_mapping(values: Mapping[Any, Any]) -> Named:
    """One row, or a column under each name."""
    parts = list(values.values())
    if parts and all(isinstance(part, Mapping) for part in parts):  # as `frame.to_dict()` gives
        keys = list(dict.fromkeys(chain.from_iterable(parts)))
        columns = {name: [part.get(key) for key in keys] for name, part in values.items()}
        return Named(list(values), columns)
    if not all(map(_is_column, parts)):
        return Named(list(values), values, is_one_row=True)
    if len({*map(len, parts)}) > 1:
        lengths = [f"{name}: {len(part):,}" for name, part in values.items()]
        raise RowError(f"The columns differ in length: {show_all(lengths)}. Give each row a cell.")
    return Named(list(values), values)


def _is_column(value: Any) -> bool:
    is_sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return is_sized and not isinstance(value, (*_SCALARS, Mapping))
