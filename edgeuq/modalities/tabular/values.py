"""Python values as rows of numbers."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, cast

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError, holding_warnings
from edgeuq.modalities.tabular.reader import NumberReader, warn_of_order
from edgeuq.modalities.tabular.shapes import (
    RowShape,
    column_name,
    describe_row,
    parse_lists,
    wrong_width,
)
from edgeuq.modalities.values import Named, SomeRowsBad, as_named, listed
from edgeuq.spelling import offering
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import fold
from edgeuq.tables.numbers import NumberParser, first_unusable, has_underscore
from edgeuq.tables.table import Decimals, show

_DEFAULTS = ReadOptions()
_NOT_REAL = (bytes, bytearray, complex, np.complexfloating, np.datetime64, np.timedelta64)

Reasons = dict[int, str]  # by a bad row's position


def number_rows(rows: Any, reader: NumberReader, options: ReadOptions = _DEFAULTS) -> Array:
    """float64 [rows, numbers], with each category's code, and NaN for a gap."""
    row_shape, rules = cast(tuple[int, ...], reader.shape), reader.cells
    reasons: Reasons = {}
    if type(rows) is np.ndarray and rows.dtype.kind in "fiub" and not rules.categories:
        table = flat_rows(rows, row_shape)
    elif (record := _of_one_record(rows, reader)) is not None:
        return np.array([record], np.float64)
    else:
        table, reasons = _of_any(rows, reader, row_shape, options)
    if reasons or options.on_error == "skip":  # otherwise the preprocessor finds these, faster
        for at, column in first_unusable(rules.with_gaps_filled(table)):
            name = column_name(reader, column)
            reason = f"the value in column {name} is not a finite 32-bit number. Correct it."
            reasons.setdefault(at, reason)
    if reasons:
        raise SomeRowsBad(reasons, np.delete(table, list(reasons), axis=0))
    return table


def _of_one_record(rows: Any, reader: NumberReader) -> list[float] | None:
    """A device's usual call. None where there is more to it."""
    record = rows[0] if type(rows) is list and len(rows) == 1 else rows
    if type(record) is not dict or not reader.features:
        return None
    try:
        return reader.cells.parse_row([record[name] for name in reader.features])
    except KeyError:
        return None


def _of_any(
    rows: Any, reader: NumberReader, row_shape: tuple[int, ...], options: ReadOptions
) -> tuple[Array, Reasons]:
    width = math.prod(row_shape)
    takes = f"an array of shape {_shape_text(row_shape)}, one such row, a data frame or dicts"
    rows = listed(rows, takes)
    # A column of a frame holds the rows of a model that takes one number.
    known = set(map(fold, reader.features)) if width == 1 else None
    named = as_named(rows, known)
    is_numbered = (
        named and named.keys and named.keys == list(range(len(named.keys)))
    )  # pandas' names for none
    if named and (not is_numbered or {*named.names} == {*reader.features}):
        return _of_named(named, reader, row_shape, options)
    if named and not hasattr(rows, "iloc"):
        return _of_columns([named.column(at) for at in named.keys], named.names, reader)
    if reader.cells and not _is_cell(rows) and not isinstance(rows, Set):
        return _of_lists(rows, reader)
    if not isinstance(rows, str) and (table := _as_numbers(rows)) is not None:
        is_list_of_rows = isinstance(rows, list) and table.ndim > 1 and table.shape != row_shape
        is_misfit = table.shape[1:] not in (row_shape, (width,))
        if is_list_of_rows and is_misfit and options.on_error == "skip":
            return _one_by_one(rows, row_shape)  # as each would be refused beside a good one
        return flat_rows(table, row_shape), {}
    if _is_cell(rows) or isinstance(rows, Set):
        raise RowError(f"This model takes numbers, not {type(rows).__name__}. Pass {takes}.")
    rows = rows.to_numpy() if hasattr(rows, "to_numpy") else rows
    is_one_row = width > 1 and all(map(_is_cell, rows))
    return _one_by_one([rows] if is_one_row else rows, row_shape)


def _of_named(
    named: Named, reader: NumberReader, row_shape: tuple[int, ...], options: ReadOptions
) -> tuple[Array, Reasons]:
    width, names = math.prod(row_shape), named.names
    places = _places(named, reader, row_shape, options)
    if hasattr(frame := named.source, "iloc") and len(places) == width:
        # At once, as pandas is slow to ask.
        frame = frame if places == list(range(len(names))) else frame.take(places, frame.ndim - 1)
        table = np.atleast_2d(frame.to_numpy(object if reader.cells.categories else None))
        if table.dtype.kind in "fiub":
            return table.astype(np.float64), {}
        if len(table) == 1 and (row := reader.cells.parse_row(table[0])) is not None:
            return np.array([row], np.float64), {}
        if reader.cells and table.dtype == object:
            return _of_columns(list(table.T), [names[at] for at in places], reader)
    return _of_columns([named.column(at) for at in places], [names[at] for at in places], reader)


def _places(
    named: Named, reader: NumberReader, row_shape: tuple[int, ...], options: ReadOptions
) -> list[int]:
    exact = {name: at for at, name in enumerate(named.names)}
    is_plain = len(exact) == len(named.names) and (
        not reader.cells.gaps or len(exact) == len(reader.features)  # or one may be misspelt
    )
    if reader.features and is_plain and exact.keys() >= {*reader.features}:
        return [exact[name] for name in reader.features]
    if reader.features or not _all_fit(named, row_shape) or options.label_column:
        return named.input_places(reader, options)
    if len(named.names) > 1:
        warn_of_order(named.names)
    return list(range(len(named.names)))


def column_names(rows: Any, reader: NumberReader, options: ReadOptions) -> tuple[str, ...]:
    """Of the inputs, for rows that have been read already. Empty where they have none."""
    named = None if reader.features else as_named(rows, None)
    if named is None or (named.is_one_row and not isinstance(rows, Mapping)):
        return ()
    with holding_warnings():
        shape = tuple(size or 1 for size in reader.shape)
        return tuple(named.names[at] for at in _places(named, reader, shape, options))


def are_feature_names(names: Sequence[str], width: int) -> bool:
    """pandas numbers the columns that have no name."""
    return 1 < len(set(map(fold, names))) == len(names) == width and not all(
        map(str.isdigit, names)
    )


def _all_fit(named: Named, row_shape: tuple[int, ...]) -> bool:
    """Whether there is a column for each number of a row, or for each channel of one window."""
    count = len(named.keys)
    is_window = row_shape[1:] == (count,) and len(named.column(0)) == row_shape[0]
    return is_window or count == math.prod(row_shape)


def _of_lists(rows: Any, reader: NumberReader) -> tuple[Array, Reasons]:
    """Rows without names, which may hold categories and gaps."""
    rows = rows.toarray() if hasattr(rows, "toarray") else rows
    rows = rows.to_numpy() if hasattr(rows, "to_numpy") else rows
    rows = rows.tolist() if hasattr(rows, "tolist") else list(rows)
    if rows and all(map(_is_cell, rows)):
        rows = [[cell] for cell in rows] if reader.shape in ((), (1,)) else [rows]
    table, reasons = parse_lists(rows, reader, NumberParser(None, Decimals(".")))
    return table, {at: f"{why}." for at, why in reasons.items()}


def _of_columns(
    columns: list[Any], names: list[str], reader: NumberReader
) -> tuple[Array, Reasons]:
    row_shape = cast(tuple[int, ...], reader.shape)
    width = math.prod(row_shape)
    if len(columns) == 1 and not all(map(_is_cell, columns[0])):  # each cell is a whole row
        return _of_lists(columns[0], reader) if reader.cells else _one_by_one(columns[0], row_shape)
    if reader.cells and len(columns) == width:
        table, problems = reader.cells.parse(
            list(map(_plain, columns)), NumberParser(None, Decimals("."))
        )
        return table, {
            at: f"in column {show(names[n])}, {why}." for at, (n, why) in problems.items()
        }
    found = (len(columns[0]) if columns else 0, len(columns))
    if len(columns) != width and row_shape not in (found, found[:1] * (len(columns) == 1)):
        with offering(()):
            raise wrong_width(names, RowShape(row_shape))
    table = np.empty(found)
    reasons: Reasons = {}
    for at, cells in enumerate(columns):
        if (array := _as_numbers(cells)) is None or array.shape != found[:1]:
            array, problems = NumberParser(None, Decimals(".")).parse([_plain(cells)])
            for row, (_, why) in problems.items():
                reasons.setdefault(row, f"in column {show(names[at])}, {why}.")
        table[:, at] = array.ravel()
    if len(columns) == width:
        return table, reasons
    return table.reshape(1, width), {0: reasons[min(reasons)]} if reasons else {}  # one window


def _one_by_one(rows: Any, row_shape: tuple[int, ...]) -> tuple[Array, Reasons]:
    width = math.prod(row_shape)
    table = np.zeros((len(rows), width))
    reasons: Reasons = {}
    for at, row in enumerate(rows):
        array = _as_numbers(row)
        if array is not None and (array.shape in (row_shape, (width,)) or array.size == width == 1):
            table[at] = array.ravel()
        else:
            takes = describe_row(RowShape(row_shape))
            reasons[at] = f"this model takes {takes}, not {show(row)}. Pass an array or a list."
    return table, reasons


def _as_numbers(values: Any) -> Array | None:
    """float64, with NaN for what is missing; None for anything that is not real numbers."""
    if isinstance(values, bytes | bytearray):
        return None
    try:
        values = values.toarray() if hasattr(values, "toarray") else values  # SciPy's sparse ones
        values = values.detach().cpu().double() if hasattr(values, "detach") else values
        array = np.asarray(values)
        # NumPy would drop an imaginary part, and count a date in its own units.
        if array.dtype.kind not in "fiubOU":
            return None
        if array.dtype.kind == "O" and any(isinstance(cell, _NOT_REAL) for cell in array.flat):
            return None
        if array.dtype.kind in "OU" and has_underscore(array.ravel()):
            return None
        array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return np.where(values.mask, np.nan, array) if hasattr(values, "filled") else array


def _plain(cells: Any) -> list[Any]:
    """With a text for each cell that `float` would misread."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "iubU":
        return list(cells.tolist())
    return [
        cell
        if type(cell) in (str, float) or (_is_cell(cell) and not isinstance(cell, _NOT_REAL))
        else str(cell)
        for cell in cells
    ]


def _is_cell(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0


def flat_rows(table: Array, row_shape: tuple[int, ...]) -> Array:
    table, width = np.asarray(table, np.float64), math.prod(row_shape)
    if table.ndim == 2 and table.shape[1] == width:
        return table
    is_flat = table.ndim < 2 and (width == 1 or table.size in (0, width))
    if row_shape not in (table.shape, table.shape[1:]) and not is_flat:
        raise RowError(
            f"This model takes rows of shape {list(row_shape)}, but the input has shape "
            f"{list(table.shape)}. Pass an array of shape {_shape_text(row_shape)}."
        )
    return table.reshape(-1, width)


def _shape_text(row_shape: tuple[int, ...]) -> str:
    return f"[{', '.join(['rows', *map(str, row_shape)])}]"
