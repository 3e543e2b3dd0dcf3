"""What every file format is turned into: named columns, in blocks of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from edgeuq.arrays import Array

Cells = Sequence[Any] | Array

BLOCK_ROWS = 4096
BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class PlainLines:
    """Whole rows without quotes. They are split only on demand, as NumPy parses them faster."""

    lines: list[str]
    separator: str
    width: int

    @cached_property
    def _cells(self) -> list[str]:
        return self.separator.join(self.lines).split(self.separator)

    def __getitem__(self, column: int) -> list[str]:
        return self._cells[column :: self.width]


@dataclass(frozen=True)
class FileContent:
    """A row's file that is in memory, as a request or a Parquet file brings it."""

    content: bytes
    name: str = "the file"

    def __str__(self) -> str:
        """As messages name it, in place of a path."""
        return self.name

    @classmethod
    def of(cls, cell: Any) -> Any:
        """From bytes, or from `{bytes, path}` as Hugging Face's datasets has it. Else the cell."""
        if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
            has_bytes = isinstance(cell["bytes"], bytes)
            return cls(cell["bytes"], cell["path"] or cls.name) if has_bytes else cell["path"]
        return cls(cell) if isinstance(cell, bytes) else cell


@dataclass(frozen=True)
class Block:
    """Consecutive rows, held by column. A row that could not be split has None in each."""

    columns: Sequence[Cells] | PlainLines
    broken: dict[int, str] = field(default_factory=dict)  # such a row's position, and why
    fraction_read: float | None = None
    # By column and position, why a cell holds no real value. It matters only if the column is used.
    unreal: dict[tuple[int, int], str] = field(default_factory=dict)
    late_keys: dict[str, list[int]] = field(
        default_factory=dict
    )  # no columns, yet these rows' keys

    @property
    def row_count(self) -> int:
        if isinstance(self.columns, PlainLines):
            return len(self.columns.lines)
        return len(self.columns[0]) if self.columns else 0


@dataclass
class Decimals:
    """A file has one decimal mark, which its first decimals show."""

    mark: str | None = None


@dataclass(frozen=True)
class Table:
    names: Sequence[str] | None  # None where the columns are known only by position
    width: int
    blocks: Iterator[Block]
    separator: str | None = None
    set_aside: tuple[int, ...] = ()  # columns that are known not to be inputs
    has_index: bool = False  # a column of row names, which shows that the names are a header
    whole_rows: int | None = None  # a column whose cells are known to be whole inputs
    decimals: Decimals = field(default_factory=Decimals)
    used: set[int] = field(default_factory=set)  # filled before the first block; others may be None


def show(value: object, limit: int = 40) -> str:
    """A cell or a name, made short and printable for a message."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def show_all(values: Sequence[object], limit: int = 12) -> str:
    shown = ", ".join(map(show, values[:limit]))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def show_some(names: Sequence[str], limit: int = 8) -> str:
    """Names for a description, where quotes would only be in the way."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more
