"""Reading rows that lie in one column of a table, which a usual name marks."""

import re
from collections.abc import Collection

from edgeuq.errors import RowError
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import (
    LABEL_NAMES,
    SortedColumns,
    fold,
    named_column,
    only_column,
    usual_columns,
)
from edgeuq.tables.formats.header import Layout, header_layout, plain_layout, splits_of, trimmed
from edgeuq.tables.table import Table, show_all


class OneColumnReader:
    """All of a `RowReader` but its converter."""

    noun: str
    usual_names: Collection[str]  # spelled as `fold` leaves them
    other_names: Collection[str] = ()  # that a header is also known by

    def line_format(self, stated: str | None, first: str, options: ReadOptions) -> str:
        names_columns = options.text_column or options.pair_column or options.label_column
        is_table = names_columns or options.keep or self._is_plainly_header(first, options)
        return stated or (("tsv" if "\t" in first else "csv") if is_table else "text")

    def layout(self, lines: list[str], separator: str, options: ReadOptions) -> Layout:
        wanted = self._wanted(options)
        for end in range(1, len(lines) + 1) if options.header else ():
            if found := header_layout(
                lines[:end], lambda cells: bool(wanted & {*map(fold, cells)})
            ):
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
        surely_named = table.names is None or table.separator is None
        free = [at for at in columns.free if at != pair and surely_named]
        if not usual and len(free) != 1:
            raise RowError(
                f"Cannot tell which column holds the {self.noun}: the columns are "
                f"{show_all(names)}. Name it with {option('--text-column')}; if the first line is "
                f"data, add {option('--no-header')} and give the column's number."
            )
        return only_column(names, usual or free, self.noun, "--text-column")

    def _wanted(self, options: ReadOptions) -> set[str]:
        return {fold(options.text_column)} if options.text_column else set(self.usual_names)

    def _is_plainly_header(self, line: str, options: ReadOptions) -> bool:
        """Whether a line that might be prose names a usual input column beside others."""
        wanted = self._wanted(options)
        known = {*wanted, *LABEL_NAMES, *self.other_names, "id", "idx"}
        for _, cells in splits_of(line) if options.header else ():
            names = [fold(cell) for cell in cells]
            if len(trimmed(cells)) > 1 and wanted.intersection(names):
                all_identifiers = re.fullmatch(r'[\w"\t;|,-]+', line.strip())
                if all_identifiers or len(known.intersection(names)) > 1:
                    return True
        return False
