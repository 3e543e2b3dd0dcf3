"""Several labels a row, in a table: one cell that lists them, or a column for each."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from edgeuq.tables.columns import LABEL_NAMES, fold, usual_columns
from edgeuq.tables.table import Block


def label_columns(names: Sequence[str], labels: Sequence[str], labelled: bool) -> dict[str, int]:
    """Each label's own column, if every label has one."""
    # A model without names has the labels 0, 1, ..., which is also how pandas names features.
    if all(map(str.isdigit, labels)) and (not labelled or usual_columns(names, LABEL_NAMES)):
        return {}
    exact = {name: at for at, name in enumerate(names)}
    folded = {fold(name): at for at, name in enumerate(names)}
    found = {label: exact.get(label, folded.get(fold(label))) for label in labels}
    places = {label: at for label, at in found.items() if at is not None}
    return places if len(set(places.values())) == len(labels) else {}


def label_list_cells(block: Block, column: int | None, own: Mapping[str, int]) -> list[str]:
    """A text for each row: its cell, or a JSON object of its cells in the labels' own columns."""
    if column is not None:
        return [_as_text(cell) for cell in block.columns[column]]
    by_row = zip(*(block.columns[at] for at in own.values()), strict=True)
    return [_as_text(dict(zip(own, cells, strict=True))) for cells in by_row]


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=str)
    return "" if cell is None else str(cell).strip()
