"""Labels in memory as a file would hold them, so that both are read by the same rules."""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from edgeuq.errors import RowError
from edgeuq.tables.label_lists import label_columns, label_list_cells
from edgeuq.tables.table import Block, show_all


def one_label_each(labels: Any, count: int) -> list[str]:
    values = np.asarray(labels, object)
    if values.shape not in ((count,), (count, 1)):
        raise RowError(
            f"There are {count:,} rows, but the labels have shape {list(values.shape)}. "
            "Give one name, index or target for each row."
        )
    return [str(_plain(value)) for value in values.ravel().tolist()]


def several_labels_each(labels: Any, count: int, several: Sequence[str]) -> list[str]:
    cells = _cells(labels, several)
    if len(cells) != count:
        raise RowError(
            f"There are {count:,} rows, but labels for {len(cells):,}. Give a list of names or "
            f"indices for each row, or an array of 0 and 1 of shape [{count}, {len(several)}]."
        )
    return label_list_cells(Block([cells]), 0, {})


def _cells(labels: Any, several: Sequence[str]) -> list[Any]:
    names = list(labels if isinstance(labels, Mapping) else getattr(labels, "columns", ()))
    if own := label_columns([str(name) for name in names], several, labelled=True):
        columns = [_plain(labels[names[at]]) for at in own.values()]
        if all(isinstance(cells, list) and len(cells) == len(columns[0]) for cells in columns):
            return [dict(zip(own, row, strict=True)) for row in zip(*columns, strict=True)]
    if len(names) == 1:
        labels = labels[names[0]]
    elif isinstance(labels, Mapping) or names != list(range(len(names))):
        raise RowError(
            f"The labels' columns are {show_all(names)}. Give one of equal length for each of "
            f"{show_all(several)}."
        )
    labels = labels.toarray() if hasattr(labels, "toarray") else labels  # SciPy's sparse arrays
    rows = _plain(np.asarray(labels) if hasattr(labels, "__array__") else labels)
    if not isinstance(rows, list):
        return [rows]
    if not _are_marks(rows, len(several), is_array=getattr(labels, "ndim", 0) == 2):
        return [None if isinstance(row, float) and math.isnan(row) else row for row in rows]
    if len(rows[0]) != len(several):
        raise RowError(
            f"The labels have {len(rows[0])} columns of 0 and 1, and the model has "
            f"{len(several)} labels. Give one column for each of {show_all(several)}."
        )
    return [dict(zip(several, row, strict=True)) for row in rows]


def _are_marks(rows: list[Any], width: int, is_array: bool) -> bool:
    """Whether each row is a 0 or a 1 for each label, and not a list of indices."""
    if not all(isinstance(row, list) for row in rows) or len({*map(len, rows)}) != 1:
        return False
    if not all(isinstance(cell, int | float) for row in rows for cell in row):
        return False
    if is_array and len(rows[0]) == width:
        return True
    if not all(cell in (0, 1) for row in rows for cell in row):
        return False
    return any(len({*row}) < len(row) or bool in map(type, row) for row in rows)


def _plain(value: Any) -> Any:
    """With lists for arrays, tuples and sets, and Python's numbers for NumPy's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        items = [_plain(each) for each in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    return value
