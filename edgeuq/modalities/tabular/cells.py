"""Cells that are no plain numbers: categories, which become codes, and gaps, which become NaN."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.tables.numbers import TRUTH_VALUES, NumberParser, Problems
from edgeuq.tables.table import Cells, show

MISSING = "the value is missing. Fill it in"
# As pandas, R, spreadsheets, databases and Weka write one.
_GAP_TEXTS = {"", "?", "\\N", *"NA N/A n/a #N/A <NA> NaN nan -NaN -nan NULL null None".split()}
_PLAIN_TYPES, _SAFELY_SMALL = {str, int, float, bool, type(None)}, 1e30
_WHOLE = re.compile(r"(-?\d+)[.,]0+")
_WITH_COMMA = re.compile(r"-?\d+,\d+")


@dataclass(frozen=True, kw_only=True)
class Categories:
    """Those that the model knows in one column."""

    column: int  # its position in a row
    names: tuple[str, ...]
    codes: tuple[float, ...]  # what the model takes for each
    unseen: float  # stands for any other

    @classmethod
    def of(cls, column: int, known: Sequence[Any], codes: Sequence[float] = ()) -> "Categories":
        """Without `codes`, each has its position."""
        codes = tuple(map(float, codes or range(len(known))))
        names = tuple(each if isinstance(each, str) else name_of_value(each) for each in known)
        return cls(column=column, names=names, codes=codes, unseen=2 * min([0, *codes]) - 1.0)


def name_of_value(value: Any) -> str:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    return str(int(value)) if is_number and value == int(value) else str(value)


def is_gap(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.strip() in _GAP_TEXTS
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or cell is np.ma.masked or type(cell).__name__ == "NAType"  # pandas'


def _gaps_among(cells: Cells) -> Array:
    try:
        return np.asarray(np.isnan(np.fromiter(map(float, cells), np.float64, len(cells))))
    except (ValueError, TypeError, OverflowError):
        return np.array(list(map(is_gap, cells)))


class _Codes:
    """Finds a category as files spell it: with spaces around it, or 7 as `7.0`."""

    def __init__(self, categories: Categories) -> None:
        pairs = list(zip(categories.names, categories.codes, strict=True))
        self.unseen = categories.unseen
        self._by_name = {name.strip(): code for name, code in pairs} | dict(pairs)

    def each(self, cells: Cells) -> list[float]:
        known = self._by_name
        return [known[c] if type(c) is str and c in known else self(c) for c in cells]

    def __call__(self, cell: Any) -> float:
        if type(cell) is str and cell in self._by_name:
            return self._by_name[cell]
        if not isinstance(cell, str) and is_gap(cell):
            return math.nan
        text = cell.decode(errors="replace") if isinstance(cell, bytes) else name_of_value(cell)
        for name in self._spellings(text.strip()):
            if name in self._by_name:
                return self._by_name[name]
        return math.nan if is_gap(text) else self.unseen

    @staticmethod
    def _spellings(text: str) -> Iterator[str]:
        yield text
        if whole := _WHOLE.fullmatch(text):
            yield whole[1]
        elif _WITH_COMMA.fullmatch(text):
            yield text.replace(",", ".")
        elif (truth := TRUTH_VALUES.get(text.lower())) is not None:
            yield from (text.capitalize(), text.lower(), str(int(truth)))


@dataclass(frozen=True)
class CellRules:
    """What the columns of one model may hold, beside numbers."""

    categories: tuple[Categories, ...] = ()
    gaps: frozenset[int] = field(default_factory=frozenset)

    def __bool__(self) -> bool:
        return bool(self.categories or self.gaps)

    @cached_property
    def _codes(self) -> dict[int, _Codes]:
        return {each.column: _Codes(each) for each in self.categories}

    def parse(self, columns: Sequence[Cells], parser: NumberParser) -> tuple[Array, Problems]:
        """float64 [rows, columns], and the rows whose values must not be used."""
        if not self:
            return parser.parse(columns)
        values = np.empty((len(columns[0]), len(columns)))
        problems: Problems = {}
        if numeric := [at for at in range(len(columns)) if at not in self._codes]:
            filled = [list(columns[at]) for at in numeric]
            is_missing = np.zeros((len(values), len(numeric)), bool)
            for nth in (nth for nth, at in enumerate(numeric) if at in self.gaps):
                is_missing[:, nth] = _gaps_among(filled[nth])
                for row in np.flatnonzero(is_missing[:, nth]).tolist():
                    filled[nth][row] = "0"
            numbers, found = parser.parse(filled)
            values[:, numeric] = np.where(is_missing, np.nan, numbers)
            problems = {row: (numeric[nth], why) for row, (nth, why) in found.items()}
        for at, code_of in self._codes.items():
            values[:, at] = code_of.each(cells := columns[at])
            for row in np.flatnonzero(values[:, at] == code_of.unseen).tolist():
                if isinstance(cells[row], list | dict | np.ndarray):
                    why = f"{show(cells[row])} is no category. Give one value"
                    problems.setdefault(row, (at, why))
            for row in () if at in self.gaps else np.flatnonzero(np.isnan(values[:, at])).tolist():
                problems.setdefault(row, (at, MISSING))
        for row in np.flatnonzero(np.isnan(values).all(axis=1)).tolist():
            if len(columns) > 1 and all(each[row] is None for each in columns):  # no row at all
                problems.setdefault(row, (0, "the value is missing, as all are. Fill some in"))
        return values, problems

    def parse_row(self, cells: Cells) -> list[float] | None:
        """Far quicker for one row of Python values. None where `parse` has work to do."""
        row = list(cells)
        if not _PLAIN_TYPES.issuperset(map(type, row)) or row.count(None) == len(row):
            return None
        for at, code_of in self._codes.items():
            row[at] = code_of(row[at])
        with suppress(TypeError, OverflowError):
            if math.hypot(*row) < _SAFELY_SMALL:  # so none is a text, a gap or too large
                return row
        for at, cell in enumerate(row):
            if cell is None or cell != cell:
                row[at] = math.nan
            if type(cell) is str or not (
                abs(row[at]) < _SAFELY_SMALL or (row[at] != row[at] and at in self.gaps)
            ):
                return None
        return row

    def with_gaps_filled(self, table: Array) -> Array:
        """With 0 for each gap that the model takes, so that any NaN that stays is a fault."""
        is_taken = np.zeros(table.shape[1], bool)
        is_taken[list(self.gaps)] = True
        return np.where(np.isnan(table) & is_taken, 0, table)

    def made_up_in(self, table: Array, rng: "np.random.Generator") -> Array:
        """Made-up numbers, now with known categories and a few gaps."""
        table = table.copy()
        for each in self.categories:
            table[:, each.column] = rng.choice(each.codes, len(table))
        for at in self.gaps:
            table[1:, at][rng.random(len(table) - 1) < 0.1] = np.nan
        return table

    def unseen(self, table: Array) -> dict[int, int]:
        """By its position, each row that has a category unknown to the model, with the column."""
        columns, codes = self._unseen_codes
        if not self.categories or not len(table):
            return {}
        if not np.count_nonzero(
            is_unseen := table.reshape(len(table), -1).take(columns, 1) == codes
        ):
            return {}
        rows = np.flatnonzero(is_unseen.any(axis=1))
        return dict(
            zip(rows.tolist(), columns[is_unseen[rows].argmax(axis=1)].tolist(), strict=True)
        )

    @cached_property
    def _unseen_codes(self) -> tuple[Array, Array]:
        return np.array(list(self._codes), int), np.array([c.unseen for c in self.categories])
