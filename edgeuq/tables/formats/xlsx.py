"""Excel workbooks. A sheet gives what it would give if it were saved as text."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any, BinaryIO

from edgeuq.backports import catch_warnings
from edgeuq.errors import RowError, first_line, needs_extra, warn
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import SEARCHED_LINES, Layout
from edgeuq.tables.reader import RowReader
from edgeuq.tables.rows import ReadOptions
from edgeuq.tables.table import BLOCK_ROWS, Block, Table, show, show_all

_Row = tuple[int, list[str]]  # its number in the sheet, and its cells


@contextmanager
def open_xlsx(stream: BinaryIO, reader: RowReader, options: ReadOptions) -> Iterator[Table | None]:
    """The first visible sheet that has the model's columns, or None if all are empty."""
    with needs_extra("xlsx", "Reading an Excel workbook"):
        import openpyxl

    with _reading():
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    with closing(book):
        visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
        sheets = [sheet for sheet in visible if any(_is_filled(row) for row in _rows(sheet))]
        chosen = next(iter(sheets), None)
        if chosen is not None and len(sheets) > 1:
            chosen = next((each for each in sheets if _suits(each, reader, options)), chosen)
            others = [sheet.title for sheet in sheets if sheet is not chosen]
            warn(
                f"Only the sheet {show(chosen.title)} is read, not {show_all(others)}. "
                "To read another, put it first."
            )
        yield None if chosen is None else _table(chosen, reader, options)


def _suits(sheet: Any, reader: RowReader, options: ReadOptions) -> bool:
    try:
        with catch_warnings(action="ignore"):  # those of the chosen sheet come later
            table = _table(sheet, reader, options)
            columns = reader.columns(table, options, False)
            first = next((block for block in table.blocks if block.row_count), None)
            return first is not None and bool(reader.converter(first, table, columns, Path()))
    except RowError:
        return False


def _table(sheet: Any, reader: RowReader, options: ReadOptions) -> Table:
    rows = dropwhile(lambda row: not _is_filled(row), _rows(sheet))
    first = list(islice(rows, SEARCHED_LINES))
    width = max(len(cells) for _, cells in first)
    layout = reader.layout([_as_line(_padded(cells, width)) for _, cells in first], "\t", options)
    empty = EmptyRows(options.on_error == "skip", "Sheet row")
    if layout.names is None:
        for number in range(1, first[0][0]):
            empty.hold(number)
    blocks = _blocks(chain(first[layout.lines_above_data :], rows), layout, empty)
    return Table(layout.names, layout.width, blocks, "\t", has_index=layout.has_index)


def _blocks(rows: Iterator[_Row], layout: Layout, empty: EmptyRows) -> Iterator[Block]:
    while batch := list(islice(rows, BLOCK_ROWS)):
        found: list[list[str]] = []
        broken: dict[int, str] = {}
        for number, cells in batch:
            if not _is_filled((number, cells)):
                empty.hold(number)
                continue
            broken |= (missing := empty.release(len(found)))
            found += [[""] * layout.width] * len(missing)
            # Beside named columns, a cell without a name is a remark.
            if layout.names is None and "".join(cells[layout.width :]).strip():
                broken[len(found)] = f"sheet row {number} has more cells than the first. Clear them"
            found.append(_padded(cells, layout.width))
        yield Block(list(zip(*found, strict=True)), broken)


def _rows(sheet: Any) -> Iterator[_Row]:
    sheet.reset_dimensions()  # some programs store too small a size, which would cut rows off
    rows, number = sheet.iter_rows(), 1
    while True:
        with _reading():
            batch = [[_text(cell) for cell in row] for row in islice(rows, SEARCHED_LINES)]
        if not batch:
            return
        yield from enumerate(batch, number)
        number += len(batch)


def _text(cell: Any) -> str:
    text = "" if cell.value is None else str(cell.value)
    return text.replace("_x000D_", "\r")  # Excel's spelling of it, which openpyxl leaves


def _is_filled(row: _Row) -> bool:
    return any(map(str.strip, row[1]))


def _padded(cells: list[str], width: int) -> list[str]:
    return cells[:width] + [""] * (width - len(cells))


def _as_line(cells: list[str]) -> str:
    """As a line of a TSV file, in which a header is looked for."""
    plain = (" ".join(cell.split()).replace('"', '""') for cell in cells)
    return "\t".join(f'"{cell}"' if re.search(r'[ ",;|]', cell) else cell for cell in plain)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with catch_warnings(action="ignore"):  # of styles and such, which are not read
            yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have several kinds
        raise RowError(
            f"The data cannot be read as an Excel workbook: {first_line(error)}. "
            "Save it again as .xlsx without a password, or as CSV."
        ) from error
