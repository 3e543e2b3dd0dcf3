"""Targets as people write them: one number a row, or one for each of several names."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.spelling import option
from edgeuq.tables.numbers import parse_labels
from edgeuq.tables.table import show, show_all


def parse_targets(written: Sequence[str], rows: Array, names: Sequence[str] = ()) -> Array:
    """float64 [rows], or [rows, targets] from a JSON list or object for each row."""
    if not names:
        return _numbers(written, written, rows, "label column")
    cells = [_cells(text, int(row), names) for text, row in zip(written, rows, strict=True)]
    columns = ([each[at] for each in cells] for at in range(len(names)))
    return np.column_stack(
        [
            _numbers(column, written, rows, f"target {show(name)}")
            for name, column in zip(names, columns, strict=True)
        ]
    )


def _numbers(cells: Sequence[str], written: Sequence[str], rows: Array, where: str) -> Array:
    values, problems = parse_labels(cells, written)
    if problems:
        at = min(problems)
        raise RowError(f"Row {rows[at]}, {where}: {problems[at][1]}.", int(rows[at]))
    return values[:, 0]


def _cells(text: str, row: int, names: Sequence[str]) -> list[str]:
    found: Any = None
    with suppress(ValueError, RecursionError):
        found = json.loads(text)
    if isinstance(found, dict) and found.keys() >= set(names):
        found = [found[name] for name in names]
    if not isinstance(found, list) or len(found) != len(names):
        raise RowError(
            f"Row {row}: {show(text)} is not a number for each of the targets {show_all(names)}. "
            f"Give a column of each name, or export with their names in {option('--labels')}.",
            row,
        )
    return ["" if cell is None else str(cell) for cell in found]
