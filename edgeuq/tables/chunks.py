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
from edgeuq.tables.columns import choose_columns
from edgeuq.tables.numbers import Problems
from edgeuq.tables.rows import Chunk, ReadOptions, RowSpec
from edgeuq.tables.table import Cells, Table, show

Converter = Callable[[Sequence[Cells]], tuple[list[Any] | Array, Problems]]


def table_chunks(
    table: Table, spec: RowSpec, options: ReadOptions, labelled: bool, image_folder: Path
) -> Iterator[Chunk]:
    columns = choose_columns(table, spec, options, labelled)
    input_names = [columns.names[at] for at in columns.inputs]
    kept = {"file": columns.inputs[0]} if spec.kind == "image" else {}
    kept |= columns.kept
    convert: Converter | None = None
    first_row = 1
    for block in table.blocks:
        count = len(block.columns[0]) if block.columns else 0
        if not count:
            continue
        cells = [block.columns[at] for at in columns.inputs]
        convert = convert or _converter(cells, input_names, table.separator, spec, image_folder)
        inputs, problems = convert(cells)

        errors: dict[int, str] = {}
        labels = None
        if columns.label is not None:
            labels = [_label_text(cell) for cell in block.columns[columns.label]]
            where = f", column {show(columns.names[columns.label])}"
            for at in (at for at, label in enumerate(labels) if not label):
                errors[at] = f"{where}: the label is missing. Fill it in"
        for at, (column, problem) in problems.items():
            where = (
                f", column {show(input_names[column])}" if table.names or table.width > 1 else ""
            )
            errors[at] = f"{where}: {problem}"
        errors |= {at: f": {problem}" for at, problem in block.broken.items()}
        errors = {first_row + at: f"Row {first_row + at}{errors[at]}" for at in sorted(errors)}

        rows = np.arange(first_row, first_row + count)
        if errors and options.on_error == "stop":
            raise EdgeuqError(f"{errors[min(errors)]}, or add --on-error skip.")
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


def _converter(
    first: Sequence[Cells], names: list[str], separator: str | None, spec: RowSpec, folder: Path
) -> Converter:
    """How to convert a file's input columns, judged by its first block."""
    if spec.kind == "text":
        return _texts
    if spec.kind == "image":
        return lambda columns: _paths(columns[0], folder)

    is_array = len(first) == 1 and numbers.holds_arrays(first[0])
    found = numbers.array_shape(first[0], spec) if is_array else (len(first),)
    shape = numbers.fit_shape(found, spec)
    if shape is None:
        raise numbers.wrong_width(names, spec)
    parser = numbers.NumberParser(separator)

    def convert(columns: Sequence[Cells]) -> tuple[Array, Problems]:
        values, problems = (
            numbers.parse_arrays(columns[0], found) if is_array else parser.parse(columns)
        )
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
