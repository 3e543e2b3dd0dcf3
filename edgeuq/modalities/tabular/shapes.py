"""Whether a row of numbers fits a model, and in what shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq import limits
from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, RowError
from edgeuq.modalities.tabular.cells import CellRules
from edgeuq.spelling import is_offered, option
from edgeuq.tables.numbers import NumberParser, Problems, first_unusable, has_underscore
from edgeuq.tables.table import Cells, show, show_all
from edgeuq.tables.windows import Window


@dataclass(frozen=True)
class RowShape:
    shape: tuple[int | None, ...] = ()  # None is an axis of any length
    features: tuple[str, ...] = ()  # the numbers' column names, where the bundle stores them
    cells: CellRules = CellRules()  # noqa: RUF009
    window: Window | None = None


def window_of(shape: Sequence[int], channels: Sequence[str]) -> Window | None:
    """None where a row of that shape is no window. Without names, time is the longer axis."""
    sizes = [size for size in shape if size > 1]
    width = len(channels) or (min(sizes) if len(sizes) == 2 else 1)
    sizes += [1] * (len(sizes) == 1)
    if len(sizes) != 2 or sizes.count(width) != 1:
        return None
    return Window(sizes[sizes[0] == width], width, tuple(channels), sizes[1] == width)


def column_count(spec: RowShape) -> int | None:
    """How many numbers make a row, unless an axis may have any length."""
    if spec.features:
        return len(spec.features)
    return None if None in spec.shape else math.prod(size or 0 for size in spec.shape)


def fit_shape(found: tuple[int, ...], spec: RowShape) -> tuple[int, ...] | None:
    """The model's shape for rows of shape `found`, if only folding or unit axes part them."""
    wanted = spec.shape or ((len(spec.features),) if spec.features else ())
    size = math.prod(found)
    if len(found) == len(wanted) and all(
        axis in (None, length) for axis, length in zip(wanted, found, strict=True)
    ):
        return found if size else None
    rest = size // math.prod(axis or 1 for axis in wanted)
    shape = tuple(axis or rest for axis in wanted)
    if not size or wanted.count(None) > 1 or math.prod(shape) != size:
        return None
    # [32, 32, 3] has the size of [3, 32, 32], but reshaping it would scramble the picture.
    long_found, long_shape = ([axis for axis in axes if axis > 1] for axes in (found, shape))
    return shape if len(found) <= 1 or long_found == long_shape else None


def wrong_width(names: Sequence[str], spec: RowShape) -> EdgeuqError:
    flags = " or ".join(map(option, filter(is_offered, ("--label-column", "--keep"))))
    aside = f", or set them aside with {flags}" if flags else ""
    return RowError(
        f"The model takes {describe_row(spec)}, but the data has {len(names)} input "
        f"{'column' if len(names) == 1 else 'columns'}: {show_all(names) or 'none'}. Add what is "
        f"missing, or remove the others{aside}."
    )


def check_row_size(count: int) -> None:
    if count > limits.MAX_ROW_CHARACTERS:
        raise RowError(
            f"A row holds {count:,} numbers, more than the limit of "
            f"{limits.MAX_ROW_CHARACTERS:,}. Check that the first axis counts the rows."
        )


def describe_row(spec: RowShape) -> str:
    if spec.features or (len(spec.shape) == 1 and spec.shape[0]):
        return f"rows of {len(spec.features) or spec.shape[0]} numbers"
    return f"rows of shape [{', '.join(str(axis or 'any') for axis in spec.shape)}]"


def holds_arrays(cells: Cells) -> bool:
    """Whether each cell of a column is a whole row, as in a NumPy file or a list in JSON."""
    return isinstance(next((cell for cell in cells if cell is not None), None), list | np.ndarray)


def parse_arrays(cells: Cells, shape: tuple[int, ...]) -> tuple[Array, Problems]:
    """float64 [rows, *shape] from cells that are arrays, and the rows that must not be used."""
    problems: Problems = {}
    values = as_floats(cells)
    if values is None or values.shape[1:] != shape:
        values = np.zeros((len(cells), *shape))
        for at, cell in enumerate(cells):
            row = as_floats(cell)
            if row is not None and row.shape == shape:
                values[at] = row
            else:
                problems[at] = 0, f"{show(cell)} is not numbers of shape {list(shape)}. Correct it"
    flat = values.reshape(len(cells), -1)
    for at, item in first_unusable(flat):
        problems[at] = 0, f"item {item + 1} is {flat[at, item]}, not a finite float32. Correct it"
    return values, problems


def parse_lists(rows: Cells, spec: RowShape, parser: NumberParser) -> tuple[Array, dict[int, str]]:
    """As `parse_arrays`, for rows that may hold categories and gaps."""
    width = column_count(spec) or 0
    misfits, table = {}, []
    for at, row in enumerate(rows):
        cells = row.tolist() if hasattr(row, "tolist") else row
        if not isinstance(cells, list | tuple) or len(cells) != width:
            misfits[at], cells = f"{show(row)} is not a row of {width} values. Correct it", ()
        table.append(cells or [None] * width)
    values, problems = spec.cells.parse(list(zip(*table, strict=True)) or [()] * width, parser)
    reasons = {at: f"in column {column_name(spec, n)}, {why}" for at, (n, why) in problems.items()}
    return values, reasons | misfits


def column_name(spec: RowShape, at: int) -> str:
    return repr(spec.features[at]) if spec.features else str(at + 1)


def unseen_categories(table: Array, spec: RowShape) -> dict[int, str]:
    """By its position, why each such row is not ordinary."""
    rows = spec.cells.unseen(table)
    known = {each.column: show_all(each.names, 6) for each in spec.cells.categories if rows}
    return {
        row: f"the model never saw its category in column {column_name(spec, at)}. Write one of "
        f"{known[at]}"
        for row, at in rows.items()
    }


def array_shape(cells: Cells, spec: RowShape) -> tuple[int, ...]:
    """The shape of the first cell that fits the model. Every other must have it too."""
    shapes = (row.shape for row in map(as_floats, cells) if row is not None and row.ndim)
    first = None
    for shape in shapes:
        if fit_shape(shape, spec) is not None:
            check_row_size(math.prod(shape))
            return shape
        first = first or shape
    found = f"have shape {list(first)}" if first else "are not arrays of numbers"
    raise RowError(f"The model takes {describe_row(spec)}, but the rows {found}. Reshape them.")


def as_floats(value: Any) -> Array | None:
    try:
        numbers = np.array(value, np.float64, order="C")
    except (ValueError, TypeError, OverflowError):
        return None
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind not in "OU"
    return numbers if is_numeric or not has_underscore(np.array(value, object).ravel()) else None
