"""Results as plain Python values: what a reader of the JSON Lines would get."""

import math
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from edgeuq.arrays import Array
from edgeuq.tables.results.lines import FLOAT, top_of


def as_records(
    rows: Sequence[int],
    fields: Mapping[str, Array],
    labels: Sequence[str],
    top_classes: int | None = None,
) -> list[dict[str, Any]]:
    columns = [_plain(values, labels, top_classes) for values in fields.values()]
    names = ("row", *fields)
    return [dict(zip(names, cells, strict=True)) for cells in zip(rows, *columns, strict=True)]


def _plain(values: Array, labels: Sequence[str], top_classes: int | None = None) -> list[Any]:
    if top_classes and values.ndim == 2 and values.dtype != bool:
        return [
            dict(zip((labels[at] for at in order), _plain(top, labels), strict=True))
            for order, top in zip(*top_of(values, top_classes), strict=True)
        ]
    cells: list[Any] = values.tolist()
    if values.ndim == 2 and values.dtype == bool:
        return [list(compress(labels, row)) for row in cells]
    if values.ndim == 2:
        return [dict(zip(labels, _plain(row, labels), strict=True)) for row in values]
    if values.dtype.kind == "f":
        return [float(FLOAT % cell) if math.isfinite(cell) else None for cell in cells]
    return cells
