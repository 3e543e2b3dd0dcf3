"""What a modality tells the readers of tables about its rows."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from edgeuq.arrays import Array
from edgeuq.tables.columns import Columns
from edgeuq.tables.formats.header import Layout
from edgeuq.tables.numbers import Problems
from edgeuq.tables.rows import ReadOptions
from edgeuq.tables.table import Block, Table
from edgeuq.tables.windows import Window

Converter = Callable[[Block], tuple[list[Any] | Array, Problems]]


class RowReader(Protocol):
    @property
    def noun(self) -> str:
        """What a row is, for messages: `text`."""

    @property
    def window(self) -> Window | None:
        """What a row is of a recording, where it could be a part of one."""

    def open_own(self, source: Path, form: str) -> AbstractContextManager[Table] | None:
        """The table of a source that is none, such as a folder; None if it holds other rows."""

    def line_format(self, stated: str | None, lines: list[str], options: ReadOptions) -> str:
        """The format of a file of lines: the stated one, else what its first lines show."""

    def is_row(self, array: list[Any]) -> bool:
        """Whether a JSON array is one row, and not a list of them."""

    def layout(self, lines: list[str], separator: str, options: ReadOptions) -> Layout:
        """Of a CSV or TSV file that starts with `lines`. One line is enough to decide."""

    def columns(self, table: Table, options: ReadOptions, labelled: bool) -> Columns: ...

    def converter(self, first: Block, table: Table, columns: Columns, folder: Path) -> Converter:
        """From cells to inputs, as judged by the first block. Paths start from `folder`."""
