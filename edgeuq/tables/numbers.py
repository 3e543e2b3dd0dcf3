"""Cells to arrays of numbers: all at once where they are clean, one by one to find what is not."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.tables.table import Cells, Decimals, PlainLines, Table, show

_FLOAT32_MAX = float(np.finfo(np.float32).max)
# `1,234` and `1.234` are a thousand in one country and about one in another.
_MAYBE_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")

TRUTH_VALUES = {"true": 1.0, "false": 0.0}

Problems = dict[int, tuple[int, str]]  # a row's position: its first bad column, and what is wrong


class UnclearNumber(str):
    """A label such as `1.234`, or one that holds several. If it is to be a number, only the rest
    of its file tells which."""

    separator: str | None
    decimals: Decimals


def label_of_table(text: str, table: Table, holds_several: bool = False) -> str:
    is_unclear = _MAYBE_THOUSANDS.search if holds_several else _MAYBE_THOUSANDS.fullmatch
    if table.separator is None or not is_unclear(text):
        return text
    label = UnclearNumber(text)
    label.separator, label.decimals = table.separator, table.decimals
    return label


def parse_labels(labels: Sequence[str], written: Sequence[str]) -> tuple[Array, Problems]:
    """float64 [rows, 1]. Where they show no decimal mark themselves, their file's holds.

    `written` are the labels as they were read, of which these are the whole or a part.
    """
    unclear = next((label for label in written if isinstance(label, UnclearNumber)), None)
    if unclear is None:
        return NumberParser().parse([labels])
    mark = _told_mark(list(labels)) or unclear.decimals.mark
    return NumberParser(unclear.separator, Decimals(mark)).parse([labels])


class NumberParser:
    """Parses one file's numbers, and notes its decimal mark in `decimals`."""

    def __init__(self, separator: str | None = None, decimals: Decimals | None = None) -> None:
        self._separator = separator
        self._decimals = decimals or Decimals()

    @property
    def _mark(self) -> str | None:
        return self._decimals.mark

    def parse(self, columns: Sequence[Cells]) -> tuple[Array, Problems]:
        """float64 [rows, columns], and the rows whose values must not be used."""
        cells = list(chain.from_iterable(columns))
        self._decimals.mark = self._mark or self._find_mark(cells)
        try:
            values = self._parse_clean(cells)
        except (ValueError, TypeError, OverflowError):
            values = np.array([self._parse_cell(cell) for cell in cells])
        values = np.ascontiguousarray(values.reshape(len(columns), -1).T)
        problems: Problems = {}
        for row, column in first_unusable(values):
            problems[row] = column, self._explain(columns[column][row])
        return values, problems

    def parse_plain(self, rows: PlainLines, columns: list[int]) -> Array | None:
        """float64 [rows, columns] at NumPy's speed, or None where `parse` has work to do."""
        if self._mark == "," or (self._mark is None and rows.separator == ";"):
            return None
        try:
            values: Array = np.loadtxt(
                rows.lines, delimiter=rows.separator, usecols=columns, comments=None, ndmin=2
            )
        except ValueError:
            return None
        if self._mark is None and (values != values.round()).any():
            self._decimals.mark = "."
        is_whole = len(values) == len(rows.lines)  # NumPy passes over what it takes for blank
        return values if is_whole and not first_unusable(values) else None

    def _find_mark(self, cells: list[Any]) -> str | None:
        texts = [cell for cell in cells if isinstance(cell, str)]
        joined = "".join(texts)
        if "," not in joined and ("." not in joined or self._separator != ";"):
            return "." if "." in joined else None
        if told := _told_mark(texts):
            return told
        marked = [text for text in texts if _MAYBE_THOUSANDS.fullmatch(text)]
        if not marked or self._separator != ";":
            return None
        if any("," in text for text in marked):
            return ","
        raise RowError(
            f"{show(marked[0])} is ambiguous: between semicolons, a point may separate thousands. "
            "Remove such points, or write decimals with a comma."
        )

    def _parse_clean(self, cells: list[Any]) -> Array:
        if self._mark == ",":  # swapping the marks makes a point fail to parse
            cells = [str.replace(cell, ".", "?").replace(",", ".") for cell in cells]
        if has_underscore(cells):
            raise ValueError
        return np.fromiter(map(float, cells), np.float64, len(cells))

    def _parse_cell(self, cell: Any) -> float:
        if isinstance(cell, str):
            if (truth := TRUTH_VALUES.get(cell.strip().lower())) is not None:
                return truth
            cell = cell.replace("\N{MINUS SIGN}", "-").replace("_", "?")
            if self._mark == ",":
                cell = cell.replace(".", "?").replace(",", ".")
        try:
            return float(cell)
        except (ValueError, TypeError, OverflowError):
            return math.nan

    def _explain(self, cell: Any) -> str:
        if cell is None or not str(cell).strip():
            return "the value is missing. Fill it in"
        if math.isfinite(self._parse_cell(cell)):
            return f"{show(cell)} is too large for float32. Scale or correct it"
        if isinstance(cell, str) and re.fullmatch(r"\s*[-+]?\d+([.,\s]\d+)+\s*", cell):
            mark = "comma" if self._mark == "," else "point"
            return (
                f"{show(cell)} is ambiguous. Write every number with a decimal {mark} "
                "and no thousands separator"
            )
        return f"{show(cell)} is not a finite number. Correct it"


def _told_mark(texts: list[str]) -> str | None:
    """The mark of most of the decimals that cannot be thousands."""
    marked = (text for text in texts if ("," in text or "." in text) and is_number(text))
    if not (telling := [text for text in marked if not _MAYBE_THOUSANDS.fullmatch(text)]):
        return None
    return "," if 2 * sum("," in text for text in telling) > len(telling) else "."


def as_number(cell: str) -> float | None:
    """A cell's number, with either decimal mark."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-").replace("_", "?"))
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    return as_number(cell) is not None


def has_underscore(cells: Cells) -> bool:
    """Only Python and NumPy read `1_000` as a number."""
    has_texts = any(issubclass(kind, str) for kind in set(map(type, cells)))
    return has_texts and any("_" in cell for cell in cells if isinstance(cell, str))


def first_unusable(values: Array) -> list[tuple[int, int]]:
    """(row, column) of each row's first value that float32 cannot hold, NaN included."""
    unusable = ~(np.abs(values) <= _FLOAT32_MAX)
    rows = np.flatnonzero(unusable.any(axis=1))
    return [(int(row), int(unusable[row].argmax())) for row in rows]
