"""Finding the numbers of a row in a table, with or without a header."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, RowError, warn
from edgeuq.modalities.tabular.npy import open_npy
from edgeuq.modalities.tabular.shapes import (
    RowShape,
    array_shape,
    as_floats,
    column_count,
    fit_shape,
    holds_arrays,
    parse_arrays,
    parse_lists,
    wrong_width,
)
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import (
    LABEL_NAMES,
    WEAK_LABEL_NAMES,
    Columns,
    SortedColumns,
    fold,
    sort_columns,
    usual_columns,
)
from edgeuq.tables.formats.header import (
    SEPARATORS,
    Layout,
    header_layout,
    is_comment,
    is_data,
    plain_layout,
    split_line,
    splits_of,
    trimmed,
)
from edgeuq.tables.numbers import NumberParser, Problems, is_number
from edgeuq.tables.reader import Converter
from edgeuq.tables.rows import named_aside
from edgeuq.tables.table import Block, Cells, PlainLines, Table, show, show_all


class NumberReader(RowShape):
    noun = "numbers"

    def open_own(self, source: Path, form: str) -> AbstractContextManager[Table] | None:
        return open_npy(source, self) if form == "npy" else None

    def line_format(self, stated: str | None, lines: list[str], options: ReadOptions) -> str:
        if stated:
            return "csv" if stated == "text" else stated
        if lines[0].lstrip().startswith("["):
            return "jsonl"
        return "tsv" if "\t" in lines[0] else "csv"

    def is_row(self, array: list[Any]) -> bool:
        row = as_floats(array)
        if row is not None and fit_shape(row.shape, self) is not None:
            return True
        is_flat = bool(array) and not any(isinstance(item, list | dict) for item in array)
        return is_flat and column_count(self) != 1  # a bad row

    def layout(self, lines: list[str], separator: str, options: ReadOptions) -> Layout:
        is_header = partial(_is_header, spec=self, options=options)
        commented = None
        for at, line in enumerate(lines):
            found = header_layout(lines, at, separator, is_header) if options.header else None
            if is_comment(line):
                commented = commented or found
                continue
            if found:
                return found
            splits = splits_of(line)
            if _are_words(lines[at:], splits):
                splits = [(" ", line.split())]
            if found := _without_header(lines, at, splits, self, options):
                comments = list(filter(is_comment, lines[:at])) if options.header else []
                found = named_by_comments(found, comments, self.features, options)
                if commented and not found.names and commented.separator == found.separator:
                    return commented if commented.width > 1 else found
                return found
            if any(is_data(cells) for _, cells in splits):
                break
        return commented or plain_layout(lines, separator, options)

    def columns(self, table: Table, options: ReadOptions, labelled: bool) -> Columns:
        columns, width = sort_columns(table, options), column_count(self)
        if options.text_column or options.pair_column:
            raise OptionError(
                f"This model takes numbers. Leave out {option('--text-column')} and "
                f"{option('--pair-column')}."
            )
        if table.whole_rows is not None:
            inputs = [table.whole_rows]
        elif self.features and table.names and not _may_hold_lists(table, columns, self):
            inputs = _feature_columns(columns.names, self)
        elif len(columns.free) == width:
            inputs = columns.free
        else:
            inputs = [at for at in columns.free if at not in columns.weak_labels]
        if table.names and not self.features and 1 < len(inputs) == width:
            warn_of_order([columns.names[at] for at in inputs])
        return columns.with_inputs(inputs, options, labelled)

    def converter(self, first: Block, table: Table, columns: Columns, folder: Path) -> Converter:
        def cells(block: Block) -> list[Cells]:
            return [block.columns[at] for at in columns.inputs]

        is_array = len(columns.inputs) == 1 and holds_arrays(cells(first)[0])
        found: tuple[int, ...] = (len(columns.inputs),)
        if is_array:
            found = (column_count(self) or 0,) if self.cells else array_shape(cells(first)[0], self)
        shape = fit_shape(found, self)
        if shape is None:
            raise wrong_width([columns.names[at] for at in columns.inputs], self)
        parser = NumberParser(table.separator, table.decimals)

        def parse(block: Block) -> tuple[Array, Problems]:
            if is_array and self.cells:
                values, problems = parse_lists(cells(block)[0], self, parser)
                return values, {row: (0, why) for row, why in problems.items()}
            if is_array:
                return parse_arrays(cells(block)[0], found)
            if isinstance(block.columns, PlainLines) and not self.cells.categories:
                plain = parser.parse_plain(block.columns, columns.inputs)
                if plain is not None:
                    return plain, {}
            return self.cells.parse(cells(block), parser)

        def convert(block: Block) -> tuple[Array, Problems]:
            values, problems = parse(block)
            return values.reshape(-1, *shape), problems

        return convert


def warn_of_order(names: Sequence[str]) -> None:
    warn(
        f"The columns {show_all(names)} are read in that order, since the bundle has seen no "
        f"names yet. It keeps those of {option('--example')}, of a fit or of a calibration, and "
        "then matches columns by name."
    )


def _is_header(cells: list[str], spec: RowShape, options: ReadOptions) -> bool:
    names = set(map(fold, cells))
    if spec.features and names.issuperset(map(fold, spec.features)):
        return True
    width = column_count(spec) or 1
    if not is_data(cells):
        return not spec.features and len(names - {""}) >= width
    # pandas numbers the columns that have no name: `,0,1,2` or `0,1,2,label`.
    others = {fold(cell) for cell in cells if not is_number(cell)}
    allowed = {"", *LABEL_NAMES, *map(fold, named_aside(options))}
    counts_up = _counts_up([cell for cell in cells if is_number(cell)], width)
    return counts_up and others <= allowed and bool(others - {""} or not cells[0])


def _counts_up(cells: list[str], width: int) -> bool:
    return len(cells) == width > 1 and all(cell == str(at) for at, cell in enumerate(cells))


def _are_words(lines: list[str], splits: list[tuple[str, list[str]]]) -> bool:
    """Whether spaces part the cells of every line alike, though only some cells are numbers."""
    rows = [line.split() for line in lines if line.strip() and not is_comment(line)]
    is_even = len(splits[0][1]) == 1 and len({*map(len, rows)}) == 1
    return is_even and bool(lines[0].strip()) and len(rows[0]) > 1 and is_data(rows[0])


def _without_header(
    lines: list[str],
    at: int,
    splits: list[tuple[str, list[str]]],
    spec: RowShape,
    options: ReadOptions,
) -> Layout | None:
    """The layout if the line at this place is a row of numbers, with only comments above it."""
    if any(line.strip(SEPARATORS + ' "') and not is_comment(line) for line in lines[:at]):
        return None
    start = max((place + 1 for place in range(at) if is_comment(lines[place])), default=0)
    width = column_count(spec)
    # In `1,2,a;b` the semicolon is inside a cell.
    for separator, cells in sorted(splits, key=lambda split: len(split[1]) < (width or 0)):
        if is_data(cells):
            if options.header and _counts_up(cells, len(cells)):
                raise RowError(
                    "The first line (0, 1, ...) may be a row, or a header that pandas wrote. "
                    f"Remove it if it is a header, and add {option('--no-header')} if it is a row."
                )
            # An empty last cell is a column if a row of the same length fills it.
            rows = (split_line(line, separator) for line in lines[at:] if not is_comment(line))
            filled = max(len(trimmed(row)) for row in rows if len(row) == len(cells))
            count = len(cells) if len(cells) == width else filled
            return Layout(separator, None, count, start, has_comments=True)
    return None


def _may_hold_lists(table: Table, columns: SortedColumns, spec: RowShape) -> bool:
    """Whether the features may all be in one column, as JSON and Parquet allow."""
    is_named = usual_columns(table.names or (), set(map(fold, spec.features)))
    free = [at for at in columns.free if at not in columns.weak_labels]
    return table.separator is None and len(free) == 1 < len(spec.features) and not is_named


def _feature_columns(names: Sequence[str], spec: RowShape) -> list[int]:
    features = spec.features
    exact: dict[str, list[int]] = {}
    folded: dict[str, list[int]] = {}
    wanted = set(features)
    for at, name in enumerate(names):
        if name in wanted:  # not folded as well: `x` must not also stand in for `X`
            exact.setdefault(name, []).append(at)
        else:
            folded.setdefault(fold(name), []).append(at)
    found = {name: exact.get(name) or folded.get(fold(name), []) for name in features}
    for name in (features[at] for at in spec.cells.gaps):  # or a misspelt key would be a gap
        found[name] = [*exact.get(name, ()), *folded.get(fold(name), ())]
    if missing := [name for name, places in found.items() if not places]:
        raise RowError(
            f"The data has no column for the model's features {show_all(missing)}. "
            f"Its columns are {show_all(names)}; add or rename some."
        )
    if repeated := [name for name, places in found.items() if len(places) > 1]:
        raise RowError(f"Several columns are named {show(repeated[0])}. Rename all but one.")
    return [found[name][0] for name in features]


def named_by_comments(
    layout: Layout, comments: list[str], features: Sequence[str], options: ReadOptions
) -> Layout:
    """With the names that a comment gives, if any does. The nearest to the data comes first."""
    wanted = set(map(fold, features))
    asked = set(map(fold, named_aside(options)))
    for comment in reversed(comments):
        for separator, names in _splits(comment, layout.width):
            folded = set(map(fold, names))
            if features:
                is_header = 2 * len(folded & wanted) > len(wanted)
            else:
                is_marked = bool(folded & {*LABEL_NAMES, *WEAK_LABEL_NAMES, *asked})
                is_header = not is_data(names) and (
                    is_marked or separator == layout.separator != " "
                )
            if is_header:
                return replace(layout, names=names)
    for comment in comments:
        _refuse_another_order(comment, features)
    return layout


def _splits(comment: str, width: int) -> list[tuple[str, list[str]]]:
    text = comment.lstrip("# ")
    return [
        (separator, names)
        for part in (text.partition(":")[2].strip(), text)  # `columns: a b`
        for separator in SEPARATORS + " "
        if part and len(names := trimmed(split_line(part, separator))) == width
    ]


def _refuse_another_order(comment: str, features: Sequence[str]) -> None:
    """A comment such as `c [m] a [s]` is no list of names, but shows that position misleads."""
    found = (re.search(rf"(?<!\w){re.escape(name)}(?!\w)", comment, re.I) for name in features)
    places = [match.start() for match in found if match]
    if 2 * len(places) > len(features) and places != sorted(places):
        raise RowError(
            f"The comment {show(comment)} names the model's features in another order, but not "
            "one for each column. Write the names alone, with commas between them; or add "
            f"{option('--no-header')} to read the columns in the model's order."
        )
