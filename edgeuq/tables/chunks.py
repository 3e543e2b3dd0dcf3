"""From a table's cells to a model's inputs, with each bad cell named by row and column."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq import limits
from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.tables import numbers
from edgeuq.tables.columns import Columns, choose_columns
from edgeuq.tables.numbers import Problems
from edgeuq.tables.rows import Chunk, ReadOptions, RowSpec
from edgeuq.tables.shapes import fit_shape, wrong_width
from edgeuq.tables.table import Block, Cells, PlainLines, Table, show

Converter = Callable[[Block], tuple[list[Any] | Array, Problems]]


def table_chunks(
    table: Table, spec: RowSpec, options: ReadOptions, labelled: bool, image_folder: Path
) -> Iterator[Chunk]:
    columns = choose_columns(table, spec, options, labelled)
    kept = {"file": columns.inputs[0]} if spec.kind == "image" else {}
    kept |= columns.kept
    convert: Converter | None = None
    first_row = 1
    for block in table.blocks:
        count = block.row_count
        if not count:
            continue
        convert = convert or _converter(block, columns, table.separator, spec, image_folder)
        inputs, problems = convert(block)
        labels = None
        if columns.label is not None:
            labels = [_label_text(cell) for cell in block.columns[columns.label]]
        reasons = _reasons(table, block, columns, problems, labels)
        errors = {first_row + at: f"Row {first_row + at}{reasons[at]}" for at in sorted(reasons)}

        rows = np.arange(first_row, first_row + count)
        if errors and options.on_error == "stop":
            raise EdgeuqError(f"{errors[min(errors)]}, or score with --on-error skip.")
        if errors:
            good = ~np.isin(rows, list(errors))
            rows = rows[good]
            inputs = list(compress(inputs, good)) if isinstance(inputs, list) else inputs[good]
            labels = None if labels is None else list(compress(labels, good))
        yield Chunk(
            rows,
            inputs,
            labels,
            {name: list(block.columns[at]) for name, at in kept.items()},
            {row: f"{message}." for row, message in errors.items()},
            block.fraction_read,
        )
        first_row += count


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


def _converter(
    first: Block, columns: Columns, separator: str | None, spec: RowSpec, folder: Path
) -> Converter:
    """How to convert a file's input columns, judged by its first block."""

    def cells(block: Block) -> list[Cells]:
        return [block.columns[at] for at in columns.inputs]

    if spec.kind == "text":
        return lambda block: _texts(cells(block))
    if spec.kind == "image":
        return lambda block: _paths(cells(block)[0], folder)

    is_array = len(columns.inputs) == 1 and numbers.holds_arrays(cells(first)[0])
    found = numbers.array_shape(cells(first)[0], spec) if is_array else (len(columns.inputs),)
    shape = fit_shape(found, spec)
    if shape is None:
        raise wrong_width([columns.names[at] for at in columns.inputs], spec)
    parser = numbers.NumberParser(separator)

    def parse(block: Block) -> tuple[Array, Problems]:
        if is_array:
            return numbers.parse_arrays(cells(block)[0], found)
        if isinstance(block.columns, PlainLines):
            values = parser.parse_plain(block.columns, columns.inputs)
            if values is not None:
                return values, {}
        return parser.parse(cells(block))

    def convert(block: Block) -> tuple[Array, Problems]:
        values, problems = parse(block)
        return values.reshape(-1, *shape), problems

    return convert


def _texts(columns: Sequence[Cells]) -> tuple[list[Any], Problems]:
    problems: Problems = {}
    for column, cells in enumerate(columns):
        for at, cell in enumerate(cells):
            if problem := _text_problem(cell):
                problems.setdefault(at, (column, problem))
    return list(columns[0] if len(columns) == 1 else zip(*columns, strict=True)), problems


def _text_problem(cell: Any) -> str | None:
    if not isinstance(cell, str) and cell is not None:
        return f"{show(cell)} is not text. Store it as a string"
    if not cell or cell.isspace():
        return "the text is missing. Fill it in"
    if len(cell) > limits.MAX_ROW_CHARACTERS:
        return f"the text is over the limit of {limits.MAX_ROW_CHARACTERS:,} characters. Shorten it"
    try:
        cell.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair; tokenizers refuse it
        return "the text holds half of a Unicode surrogate pair. Remove it"
    return None


def _paths(cells: Cells, folder: Path) -> tuple[list[Any], Problems]:
    paths = [folder / str(cell or "").strip() for cell in cells]
    return paths, {
        at: (0, f"there is no file {show(path, 200)}. Correct the path")
        for at, path in enumerate(paths)
        if not os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on a name too long)
    }


def _label_text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()
