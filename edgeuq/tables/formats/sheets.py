"""A workbook's cells as a person sees them, and those that only look like values."""

import functools
import re
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

from edgeuq.errors import RowError, first_line, needs_extra
from edgeuq.tables.table import BLOCK_BYTES

_ROWS_AT_ONCE = 32
_STALE = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_NOT_COMPUTED = (
    "its formula has not been computed. Open the workbook in a spreadsheet program, and save it"
)


class SheetRow(NamedTuple):
    number: int
    cells: list[str]
    unreal: dict[int, str]  # by column, why a cell holds no real value

    @property
    def is_filled(self) -> bool:
        return any(map(str.strip, self.cells))


class Workbook(ExitStack):
    """openpyxl gives formulas or their saved values, so a book with formulas is opened twice."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__()
        self._stream = stream
        sheets = self._open(data_only=False).worksheets
        with _reading():
            if not sheets:
                raise ValueError("it is in the form Strict Open XML, or has no sheet")
        self.visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]

    def rows(self, sheet: Any) -> Iterator[SheetRow]:
        saved: Iterator[tuple[int, Any]] | None = None
        for number, written in _numbered(sheet):
            cells = written
            if any(cell.data_type == "f" for cell in written):
                saved = saved or _numbered(self._values[sheet.title])
                cells = next(row for at, row in saved if at == number)
            texts, unreal = [_text(cell) for cell in cells], {}
            for at, cell in enumerate(cells):
                if cell.data_type == "e":
                    unreal[at] = f"it holds the error {cell.value}. Correct it"
                elif written[at].data_type == "f" and self._is_not_computed(cell):
                    texts[at], unreal[at] = texts[at] or _text(written[at]), _NOT_COMPUTED
            yield SheetRow(number, texts, unreal)

    def merged(self, sheet: Any) -> dict[int, list[tuple[slice, int]]]:
        """By first row, the columns and the last row of each merged range."""
        from openpyxl.utils import range_boundaries

        found, tail = set(), b""
        with _reading(), sheet._get_source() as source:  # a streamed sheet does not list them
            while piece := source.read(BLOCK_BYTES):
                found.update(_MERGED.findall(tail + piece))
                tail = piece[-64:]
            bounds = [range_boundaries(each.decode()) for each in found]
        ranges: dict[int, list[tuple[slice, int]]] = {}
        for left, top, right, bottom in bounds:
            ranges.setdefault(top, []).append((slice(left - 1, right), bottom))
        return ranges

    def _is_not_computed(self, cell: Any) -> bool:
        if cell.value is None:
            return bool(cell.data_type != "str")  # which marks a text that came out empty
        return bool(cell.value == 0 and cell.data_type == "n" and self._asks_for_computing)

    @functools.cached_property
    def _asks_for_computing(self) -> bool:
        """Programs that cannot compute store a 0, and set this. openpyxl shows it always set."""
        with _reading(), zipfile.ZipFile(self._stream) as archive:
            books = (name for name in archive.namelist() if name.endswith("workbook.xml"))
            return any(_STALE.search(archive.read(name)) for name in books)

    @functools.cached_property
    def _values(self) -> Any:
        return self._open(data_only=True)

    def _open(self, data_only: bool) -> Any:
        with needs_extra("xlsx", "Reading an Excel workbook"):
            import openpyxl

        with _reading():
            book = openpyxl.load_workbook(self._stream, read_only=True, data_only=data_only)
        return self.enter_context(closing(book))


def _numbered(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs store too small a size, which would cut rows off
    rows = enumerate(sheet.iter_rows(), 1)
    while True:
        with _reading():
            batch = list(islice(rows, _ROWS_AT_ONCE))
        if not batch:
            return
        yield from batch


def _text(cell: Any) -> str:
    text = "" if cell.value is None else str(cell.value)
    return text.replace("_x000D_", "\r")  # Excel's spelling of it, which openpyxl leaves


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # zipfile, the XML parser and openpyxl each have several kinds
        raise RowError(
            f"The data cannot be read as an Excel workbook: {first_line(error)}. "
            "Save it again as an ordinary .xlsx without a password, or as CSV."
        ) from error
