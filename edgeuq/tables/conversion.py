"""From a table's cells to a model's inputs, with each bad cell named by row and column."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.errors import RowError, holding_warnings
from edgeuq.spelling import is_offered, option
from edgeuq.tables.columns import Columns
from edgeuq.tables.labels import label_columns, label_list_cells
from edgeuq.tables.numbers import Problems, label_of_table
from edgeuq.tables.reader import Converter, RowReader
from edgeuq.tables.rows import ReadOptions, Rows
from edgeuq.tables.table import Block, FileContent, Table, show, show_all

_NULL_LABELS = (
    "the labels are missing, since null is neither a number nor an empty list. Fill them in"
)


def table_chunks(
    table: Table,
    reader: RowReader,
    options: ReadOptions,
    labelled: bool,
    folder: Path,
    several: Sequence[str] = (),
) -> Iterator[Rows]:
    """`several` names the model's labels or targets, where each may have a column."""
    own = {} if options.label_column else label_columns(table.names or (), several, labelled)
    columns = reader.columns(replace(table, set_aside=tuple(own.values())), options, labelled)
    if not set(own.values()).isdisjoint(columns.inputs):  # features that are named as labels are
        own = {}
    label_places = [at for at in (columns.label, *own.values()) if labelled and at is not None]
    groups = [at for name, at in columns.kept.items() if name == options.group_column]
    needed = {*columns.inputs, *label_places, *groups}
    table.used.update(needed, columns.kept.values())

    @lru_cache(1024)
    def matters(key: str) -> bool:
        wider = replace(table, names=[*(table.names or ()), key], set_aside=tuple(own.values()))
        with suppress(RowError), holding_warnings():
            other = reader.columns(wider, options, labelled)
            return (other.inputs, other.label) != (columns.inputs, columns.label)
        return True

    convert: Converter | None = None
    first_row = 1
    for block in table.blocks:
        count = block.row_count
        if not count:
            continue
        convert = convert or reader.converter(block, table, columns, folder)
        inputs, problems = convert(block)
        labels = None
        if several and labelled and (own or columns.label is not None):
            listed = _listed_labels(block, None if own else columns.label, own, several)
            labels = [label_of_table(text, table, holds_several=True) for text in listed]
        elif columns.label is not None:
            cells = block.columns[columns.label]
            labels = [label_of_table(_label_text(cell), table) for cell in cells]
        reasons = _reasons(table, block, columns, problems, None if several else labels)
        unusable = {place: why for place, why in block.unreal.items() if place[0] in needed}
        for column in label_places if several else ():
            nulls = (at for at, cell in enumerate(block.columns[column]) if cell is None)
            unusable |= {(column, at): _NULL_LABELS for at in nulls if at not in block.broken}
        for (column, at), why in unusable.items():
            reasons[at] = f", column {show(columns.names[column])}: {why}"
        if isinstance(inputs, list):  # numbers fail by themselves
            reasons |= dict.fromkeys(_headers(table, block), ": it repeats the header. Remove it")
        for key in filter(matters, block.late_keys):
            why = f": the first rows lack its key {show(key)}. Give every row the same keys"
            reasons |= dict.fromkeys(block.late_keys[key], why)
        errors = {first_row + at: f"Row {first_row + at}{reasons[at]}" for at in sorted(reasons)}

        rows = np.arange(first_row, first_row + count)
        if errors and options.on_error == "stop":
            row = min(errors)
            skip = f", or add {option('--on-error', 'skip')}" if is_offered("--on-error") else ""
            raise RowError(f"{errors[row]}{skip}.", row)
        if errors:
            good = ~np.isin(rows, list(errors))
            rows = rows[good]
            inputs = list(compress(inputs, good)) if isinstance(inputs, list) else inputs[good]
            labels = None if labels is None else list(compress(labels, good))
        yield Rows(
            rows,
            inputs,
            labels,
            {name: _kept(block, at, columns) for name, at in columns.kept.items()},
            {row: f"{message}." for row, message in errors.items()},
            block.fraction_read,
            columns=tuple(columns.names[at] for at in columns.inputs) if table.names else (),
        )
        first_row += count


def _listed_labels(
    block: Block, column: int | None, own: dict[str, int], several: Sequence[str]
) -> list[str]:
    marks = None if column is None else block.columns[column]
    if not isinstance(marks, np.ndarray):
        return label_list_cells(block, column, own)
    if marks.shape[1:] != (len(several),):  # a NumPy file's 0 or 1 for each label
        raise RowError(
            f"Each row's labels have shape {list(marks.shape[1:])}, and the model has "
            f"{len(several)} labels. Save a number for each of {show_all(several)}."
        )
    places = {label: at for at, label in enumerate(several)}
    return label_list_cells(Block(marks.T.tolist()), None, places)


def _headers(table: Table, block: Block) -> list[int]:
    """Files that were joined each bring theirs."""
    if not (table.names and table.separator and len(table.names) > 1):
        return []
    *others, (column, last) = enumerate(table.names)
    alike = [at for at, cell in enumerate(block.columns[column]) if cell == last]
    cells = {n: block.columns[n] for n, _ in others} if alike else {}
    # The first may begin with a byte-order mark.
    return [
        at for at in alike if all(str(cells[n][at]).strip("\ufeff ") == name for n, name in others)
    ]


def _reasons(
    table: Table, block: Block, columns: Columns, problems: Problems, labels: list[str] | None
) -> dict[int, str]:
    """For each bad row's position, what follows "Row N" in its message."""

    def reason(column: int, problem: str) -> str:
        has_columns = table.names or table.width > 1
        return (
            f", column {show(columns.names[column])}: {problem}" if has_columns else f": {problem}"
        )

    reasons: dict[int, str] = {}
    if columns.label is not None and labels:
        missing = reason(columns.label, "the label is missing. Fill it in")
        reasons = {at: missing for at, label in enumerate(labels) if not label}
    reasons |= {at: reason(columns.inputs[nth], why) for at, (nth, why) in problems.items()}
    return reasons | {at: f": {why}" for at, why in block.broken.items()}


def _label_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _kept(block: Block, column: int, columns: Columns) -> list[Any]:
    """Of a file that the table holds, only its name."""
    cells = block.columns[column]
    found = map(FileContent.of, cells) if column in columns.inputs else cells
    return [str(cell) if isinstance(cell, FileContent) else cell for cell in found]
