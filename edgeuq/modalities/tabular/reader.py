"""Finding the numbers of a row in a table, with or without a header."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqWarning, OptionError, RowError
from edgeuq.modalities.tabular.npy import open_npy
from edgeuq.modalities.tabular.shapes import (
    RowShape,
    array_shape,
    column_count,
    fit_shape,
    holds_arrays,
    parse_arrays,
    wrong_width,
)
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import LABEL_NAMES, Columns, fold, sort_columns, usual_columns
from edgeuq.tables.formats.header import (
    SEPARATORS,
    Layout,
    header_layout,
    is_data,
    plain_layout,
    splits_of,
    trimmed,
)
from edgeuq.tables.numbers import NumberParser, Problems, is_number
from edgeuq.tables.reader import Converter
from edgeuq.tables.table import Block, Cells, PlainLines, Table, show, show_all


class NumberReader(RowShape):
    noun = "numbers"

    def open_own(self, source: Path, form: str) -> AbstractContextManager[Table] | None:
        return open_npy(source, self) if form == "npy" else None

    def line_format(self, stated: str | None, first: str, options: ReadOptions) -> str:
        if stated:
            return "csv" if stated == "text" else stated
        if first.lstrip().startswith("["):
            return "jsonl"
        return "tsv" if "\t" in first else "csv"

    def layout(self, lines: list[str], separator: str, options: ReadOptions) -> Layout:
        for end, line in enumerate(lines, 1):
            is_header = partial(_is_header, spec=self, options=options)
            if options.header and (found := header_layout(lines[:end], is_header)):
                return found
            if not line.startswith("#"):
                splits = splits_of(line)
                if found := _without_header(lines[:end], splits, self, options):
                    return found
                if any(is_data(cells) for _, cells in splits):
                    break
        return plain_layout(lines, separator, options)

    def columns(self, table: Table, options: ReadOptions, labelled: bool) -> Columns:
        columns, width = sort_columns(table, options), column_count(self)
        if options.text_column or options.pair_column:
            raise OptionError(
                f"This model takes numbers. Leave out {option('--text-column')} and "
                f"{option('--pair-column')}."
            )
        if self.features and table.names and not _may_hold_lists(table, columns.free, self):
            inputs = _feature_columns(columns.names, self.features)
        elif len(columns.free) == width:
            inputs = columns.free
        else:
            inputs = [at for at in columns.free if at not in columns.weak_labels]
        if table.names and not self.features and 1 < len(inputs) == width:
            warnings.warn(
                f"The columns {show_all([columns.names[at] for at in inputs])} are read in that "
                "order, since the bundle has no feature names. To match by name, export with "
                f'"features" in {option("--preprocess")}.',
                EdgeuqWarning,
                stacklevel=2,
            )
        return columns.with_inputs(inputs, options, labelled)

    def converter(self, first: Block, table: Table, columns: Columns, folder: Path) -> Converter:
        def cells(block: Block) -> list[Cells]:
            return [block.columns[at] for at in columns.inputs]

        is_array = len(columns.inputs) == 1 and holds_arrays(cells(first)[0])
        found = array_shape(cells(first)[0], self) if is_array else (len(columns.inputs),)
        shape = fit_shape(found, self)
        if shape is None:
            raise wrong_width([columns.names[at] for at in columns.inputs], self)
        parser = NumberParser(table.separator)

        def parse(block: Block) -> tuple[Array, Problems]:
            if is_array:
                return parse_arrays(cells(block)[0], found)
            if isinstance(block.columns, PlainLines):
                values = parser.parse_plain(block.columns, columns.inputs)
                if values is not None:
                    return values, {}
            return parser.parse(cells(block))

        def convert(block: Block) -> tuple[Array, Problems]:
            values, problems = parse(block)
            return values.reshape(-1, *shape), problems

        return convert


def _is_header(cells: list[str], spec: RowShape, options: ReadOptions) -> bool:
    names = set(map(fold, cells))
    if spec.features and names.issuperset(map(fold, spec.features)):
        return True
    width = column_count(spec) or 1
    if not is_data(cells):
        return not spec.features and len(names - {""}) >= width
    # pandas numbers the columns that have no name: `,0,1,2` or `0,1,2,label`.
    others = {fold(cell) for cell in cells if not is_number(cell)}
    allowed = {"", *LABEL_NAMES, *map(fold, [*options.keep, options.label_column or ""])}
    counts_up = _counts_up([cell for cell in cells if is_number(cell)], width)
    return counts_up and others <= allowed and bool(others - {""} or not cells[0])


def _counts_up(cells: list[str], width: int) -> bool:
    return len(cells) == width > 1 and all(cell == str(at) for at, cell in enumerate(cells))


def _without_header(
    lines: list[str], splits: list[tuple[str, list[str]]], spec: RowShape, options: ReadOptions
) -> Layout | None:
    """The layout if the last line is a row of numbers, with only comments above it."""
    if any(line.strip(SEPARATORS + " ") and not line.startswith("#") for line in lines[:-1]):
        return None
    width = column_count(spec)
    for separator, cells in splits:
        if is_data(cells):
            if options.header and _counts_up(cells, len(cells)):
                warnings.warn(
                    "The first line (0, 1, ...) is scored as a row, but may be a header that "
                    f"pandas wrote. If so, remove it; if not, {option('--no-header')} silences "
                    "this.",
                    EdgeuqWarning,
                    stacklevel=2,
                )
            count = len(cells if len(cells) == width else trimmed(cells))
            return Layout(separator, None, count, len(lines) - 1)
    return None


def _may_hold_lists(table: Table, free: list[int], spec: RowShape) -> bool:
    """Whether the features may all be in one column, as JSON and Parquet allow."""
    is_named = usual_columns(table.names or (), set(map(fold, spec.features)))
    return table.separator is None and len(free) == 1 < len(spec.features) and not is_named


def _feature_columns(names: Sequence[str], features: Sequence[str]) -> list[int]:
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    wanted = set(features)
    for at, name in enumerate(names):
        if name in wanted:  # not folded as well: `x` must not also stand in for `X`
            exact.setdefault(name, []).append(at)
        else:
            folded.setdefault(fold(name), []).append(at)
    found = {name: exact.get(name) or folded.get(fold(name), []) for name in features}
    if missing := [name for name, places in found.items() if not places]:
        raise RowError(
            f"The data has no column for the model's features {show_all(missing)}. "
            f"Its columns are {show_all(names)}; add or rename some."
        )
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise RowError(f"Several columns are named {show(repeated[0])}. Rename all but one.")
    return [found[name][0] for name in features]
