"""Excel workbooks. A sheet gives what it would give if it were saved as text."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from edgeuq.errors import RowError, holding_warnings, warn
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import SEARCHED_LINES, Layout
from edgeuq.tables.formats.sheets import SheetRow, Workbook
from edgeuq.tables.reader import RowReader
from edgeuq.tables.rows import ReadOptions
from edgeuq.tables.table import BLOCK_ROWS, Block, Table, show, show_all


@contextmanager
def open_xlsx(stream: BinaryIO, reader: RowReader, options: ReadOptions) -> Iterator[Table | None]:
    """The visible sheet that has the model's columns, or None if all are empty."""
    with Workbook(stream) as book:
        sheets = [each for each in book.visible if any(row.is_filled for row in book.rows(each))]
        chosen = next(iter(sheets), None)
        if chosen is not None and len(sheets) > 1:
            chosen, *rivals = [s for s in sheets if _suits(book, s, reader, options)] or [chosen]
            if rivals:
                raise RowError(
                    f"The sheets {show_all([each.title for each in (chosen, *rivals)])} all have "
                    "the model's columns, and only one can be read. Hide the others, or copy "
                    "their rows into it."
                )
            others = show_all([sheet.title for sheet in sheets if sheet is not chosen])
            warn(
                f"Only the sheet {show(chosen.title)} is read, not {others}, for want of the "
                "model's columns."
            )
        yield None if chosen is None else _table(book, chosen, reader, options)


def _suits(book: Workbook, sheet: Any, reader: RowReader, options: ReadOptions) -> bool:
    try:
        with holding_warnings():  # those of the chosen sheet come later
            table = _table(book, sheet, reader, options)
            columns = reader.columns(table, options, False)
            first = next((block for block in table.blocks if block.row_count), None)
            return first is not None and bool(reader.converter(first, table, columns, Path()))
    except RowError:
        return False


def _table(book: Workbook, sheet: Any, reader: RowReader, options: ReadOptions) -> Table:
    rows = dropwhile(lambda row: not row.is_filled, book.rows(sheet))
    first = list(islice(rows, SEARCHED_LINES))
    width = max(len(row.cells) for row in first)
    layout = reader.layout([_as_line(_padded(row.cells, width)) for row in first], "\t", options)
    empty = EmptyRows(options.on_error == "skip", "Sheet row")
    if layout.names is None:
        for number in range(1, first[0].number):
            empty.hold(number)
    data = chain(first[layout.lines_above_data :], rows)
    blocks = _blocks(_unmerged(data, book.merged(sheet), layout.width), layout, empty)
    return Table(layout.names, layout.width, blocks, "\t", has_index=layout.has_index)


def _unmerged(
    rows: Iterator[SheetRow], ranges: Mapping[int, list[tuple[slice, int]]], width: int
) -> Iterator[SheetRow]:
    """Only the first of merged cells holds their value. A row with nothing else stays empty."""
    current: list[tuple[slice, int, SheetRow]] = []
    for row in rows:
        current = [each for each in current if each[1] >= row.number]
        current += [(columns, last, row) for columns, last in ranges.get(row.number, ())]
        for columns, _, top in current if row.is_filled else ():
            row.cells.extend([""] * (width - len(row.cells)))
            for at in range(width)[columns]:
                row.cells[at] = "".join(top.cells[columns][:1])
                if columns.start in top.unreal:
                    row.unreal[at] = top.unreal[columns.start]
        yield row


def _blocks(rows: Iterator[SheetRow], layout: Layout, empty: EmptyRows) -> Iterator[Block]:
    while batch := list(islice(rows, BLOCK_ROWS)):
        found: list[list[str]] = []
        broken: dict[int, str] = {}
        unreal: dict[tuple[int, int], str] = {}
        for row in batch:
            number, cells = row.number, row.cells
            if not row.is_filled:
                empty.hold(number)
                continue
            broken |= (missing := empty.release(len(found)))
            found += [[""] * layout.width] * len(missing)
            # Beside named columns, a cell without a name is a remark.
            if layout.names is None and "".join(cells[layout.width :]).strip():
                broken[len(found)] = f"sheet row {number} has more cells than the first. Clear them"
            unreal |= {(at, len(found)): why for at, why in row.unreal.items()}
            found.append(_padded(cells, layout.width))
        yield Block(list(zip(*found, strict=True)), broken, unreal=unreal)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _as_line(cells: list[str]) -> str:
    """As a line of a TSV file, in which a header is looked for."""
    plain = (" ".join(cell.split()).replace('"', '""') for cell in cells)
    return "\t".join(f'"{cell}"' if re.search(r'[ ",;|]', cell) else cell for cell in plain)
