"""Reading rows that lie in one column of a table, which a usual name marks."""

import re
from collections.abc import Collection
from typing import Any

from edgeuq.errors import RowError
from edgeuq.spelling import is_offered, option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import (
    LABEL_NAMES,
    SortedColumns,
    fold,
    named_column,
    only_column,
    usual_columns,
)
from edgeuq.tables.formats.header import (
    Layout,
    header_layout,
    is_all_quoted,
    is_data,
    plain_layout,
    split_line,
    splits_of,
    trimmed,
)
from edgeuq.tables.rows import named_aside
from edgeuq.tables.table import Table, show, show_all
from edgeuq.tables.windows import Window

_UNNAMED_INDEX = re.compile(r'("")?,[^\s,]|"";"')  # how pandas and R start a header
_INDEXED_ROW = re.compile(r'"?\d+"?[,;]')
_LAST_CELL = re.compile(r"\S([,;|])[\w.+-]+\s*$")
_FEWEST_ALIKE = 3


class OneColumnReader:
    """All of a `RowReader` but its converter."""

    noun: str
    window: Window | None = None
    usual_names: Collection[str]  # spelled as `fold` leaves them
    other_names: Collection[str] = ()  # that a header is also known by

    def line_format(self, stated: str | None, lines: list[str], options: ReadOptions) -> str:
        if stated:
            return stated
        names_columns = options.text_column or options.pair_column or named_aside(options)
        if names_columns or self._is_plainly_header(lines, options):
            return "tsv" if "\t" in lines[0] else "csv"
        self._refuse_cells([line.strip() for line in lines if line.strip()])
        if options.header and lines[1:] and fold(lines[0]) in self.usual_names:
            raise RowError(
                f"The first line, {show(lines[0])}, may be a header. If so, add "
                f"{option('--input-format', 'tsv')}; if it is a row, {option('--no-header')}."
            )
        return "text"

    def is_row(self, array: list[Any]) -> bool:
        return False

    def layout(self, lines: list[str], separator: str, options: ReadOptions) -> Layout:
        wanted = self._wanted(options)

        def is_header(cells: list[str]) -> bool:
            return bool(wanted & {*map(fold, cells)})

        # Under pandas' own header, whatever a later line looks like, it is a row.
        is_indexed = _UNNAMED_INDEX.match(lines[0]) and _INDEXED_ROW.match("".join(lines[1:2]))
        for at in range(1 if is_indexed else len(lines)) if options.header else ():
            if found := header_layout(lines, at, separator, is_header):
                if at and not options.text_column:
                    self._refuse_two_headers(lines[at - 1], found, options)
                return found
        return plain_layout(lines, separator, options)

    def choose_column(
        self, table: Table, columns: SortedColumns, options: ReadOptions, pair: int | None = None
    ) -> int:
        names = columns.names
        if options.text_column:
            return named_column(names, options.text_column, "--text-column")
        usual = [at for at in usual_columns(names, self.usual_names) if at != pair]
        # An unknown name in a text file's first line may be a row, which must not be lost.
        surely_named = table.names is None or table.separator is None or table.has_index
        free = [at for at in columns.free if at != pair and surely_named]
        if not usual and len(free) != 1:
            remedy = f"Name it with {option('--text-column')}"
            if not is_offered("--text-column"):
                remedy = "Pass that column alone"
            elif not surely_named:
                remedy += (
                    f"; if the first line is data, add {option('--no-header')} and give the "
                    "column's number"
                )
            raise RowError(
                f"Cannot tell which column holds the {self.noun}: the columns are "
                f"{show_all(names) or 'none'}. {remedy}."
            )
        return only_column(names, usual or free, self.noun, "--text-column")

    def _wanted(self, options: ReadOptions) -> set[str]:
        return {fold(options.text_column)} if options.text_column else set(self.usual_names)

    def known_names(self, options: ReadOptions) -> set[str]:
        return {*self._wanted(options), *LABEL_NAMES, *self.other_names, "id", "idx"}

    def _refuse_cells(self, lines: list[str]) -> None:
        """Lines that nearly all have a second cell, which would be read as part of the first."""
        marks = [found[1] if (found := _LAST_CELL.search(line[-64:])) else "" for line in lines]
        if 2 * sum("\t" in line for line in lines) > len(lines):
            mark = "a tab"
        elif len(lines) >= _FEWEST_ALIKE and all(marks):
            mark = repr(marks[0])
        else:
            return
        raise RowError(
            f"The lines have cells with {mark} between them, as in {show(lines[0])}. If one is "
            f"the {self.noun}, give its number with {option('--no-header')} "
            f"{option('--text-column', 'N')}, or its name if the first line is a header. "
            f"To read each line whole, add {option('--input-format', 'text')}."
        )

    def _refuse_two_headers(self, above: str, found: Layout, options: ReadOptions) -> None:
        """`,body text` is a header as pandas saves it, or a title in a sheet's second column."""
        upper, lower = split_line(above, found.separator), found.names or []
        if len(upper) != len(lower) or len(upper) < 2 or upper[0] or not all(upper[1:]):
            return
        if lower[0] and fold(lower[0]) not in self.known_names(options):
            raise RowError(
                f"The header could be {show_all(upper)}, or the next line, {show_all(lower)}. "
                f"Name the {self.noun}'s column with {option('--text-column')}."
            )

    def _is_plainly_header(self, lines: list[str], options: ReadOptions) -> bool:
        """Whether a line that might be prose names a usual input column beside others."""
        line, wanted, known = lines[0], self._wanted(options), self.known_names(options)
        if not options.header:
            return False
        if _UNNAMED_INDEX.match(line):
            return True
        is_counted = "".join(lines[1:2]).startswith('"1"')
        if is_all_quoted(line) and (is_counted or wanted & {*map(fold, split_line(line, " "))}):
            return True  # as R writes it
        for separator, cells in splits_of(line):
            names = [fold(cell) for cell in cells]
            if len(trimmed(cells)) > 1 and wanted.intersection(names):
                is_no_prose = separator == "\t" or re.fullmatch(r'[\w"\t;|,-]+', line.strip())
                if (is_no_prose and not is_data(cells)) or len(known.intersection(names)) > 1:
                    return True
        return False
