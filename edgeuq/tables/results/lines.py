"""Results as lines of JSON or CSV, and as the plain values that a reader of those would get.

Each column is written whole, and the lines are joined from them, since that is the fast way.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, repeat
from typing import Any

import msgspec
import numpy as np

from edgeuq.arrays import Array

FLOAT = "%.7g"
_MANY_ROWS = 128
_DECADES = np.array([float(f"1e{power}") for power in range(-4, 7)])
_SCALES = np.array([np.nan, *(float(10**power) for power in range(10, 0, -1)), np.nan])
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# A spreadsheet may split at semicolons and tabs too, and find a formula behind one.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode

Piece = str | list[str]  # of a line: the same for all rows, or each row's own


@dataclass(frozen=True)
class ResultRows:
    """Rows that all have the same fields."""

    rows: list[int]
    kept: Mapping[str, Sequence[Any]]
    fields: Mapping[str, Array]
    texts: Sequence[str] | None = None  # the inputs, where they are text


class JsonLines:
    has_header = False

    def __init__(self, labels: Sequence[str], top_classes: int | None = None) -> None:
        self._labels = labels
        self._top_classes = top_classes
        self._keys = np.array([f"{_json(label)}: " for label in labels], object)

    def header(self, results: ResultRows) -> list[str]:
        return []

    def scored(self, results: ResultRows) -> list[str]:
        pieces: list[Piece] = ['{"row": ', list(map(str, results.rows))]
        for name, cells in results.kept.items():
            pieces += [f", {_json(name)}: ", list(map(_json, cells))]
        written: dict[int, list[str]] = {}  # `uncertainty` is another field's array
        for name, values in results.fields.items():
            pieces.append(f", {_json(name)}: ")
            if values.ndim == 1 or values.dtype == bool:
                written[id(values)] = written.get(id(values)) or self._column(values)
                pieces.append(written[id(values)])
                continue
            keys: Sequence[Piece] = self._keys.tolist()
            if self._top_classes:
                order, values = top_of(values, self._top_classes)
                keys = self._keys[order].T.tolist()
            for at, (key, column) in enumerate(zip(keys, values.T, strict=True)):
                pieces += [", " if at else "{", key, self._column(column)]
            pieces.append("}")
        return _lines([*pieces, "}"])

    def _column(self, values: Array) -> list[str]:
        return _column(values, self._labels, _json, "null")

    def skipped(self, results: ResultRows, errors: list[str]) -> list[str]:
        return self.scored(ResultRows(results.rows, results.kept, {"error": np.array(errors)}))


class Csv:
    has_header = True

    def __init__(self, labels: Sequence[str], skips: bool) -> None:
        self._labels = labels
        self._skips = skips
        self._field_count = 0

    def header(self, results: ResultRows) -> list[str]:
        names = flat_names(results.fields, self._labels)
        self._field_count = len(names)
        return [",".join(map(csv_cell, ["row", *results.kept, *names] + ["error"] * self._skips))]

    def scored(self, results: ResultRows) -> list[str]:
        pieces = self._leading(results)
        for values in results.fields.values():
            for part in [values] if values.ndim == 1 or values.dtype == bool else values.T:
                pieces += [",", _column(part, self._labels, csv_cell, "")]
        return _lines([*pieces, "," * self._skips])

    def skipped(self, results: ResultRows, errors: list[str]) -> list[str]:
        blanks = "," * (self._field_count + 1)
        return _lines([*self._leading(results), blanks, list(map(csv_cell, errors))])

    def _leading(self, results: ResultRows) -> list[Piece]:
        pieces: list[Piece] = [list(map(str, results.rows))]
        for cells in results.kept.values():
            pieces += [",", list(map(csv_cell, cells))]
        return pieces


def top_of(probabilities: Array, count: int) -> tuple[Array, Array]:
    """Each row's likeliest labels and their probabilities. Of equals, the earlier comes first."""
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    return order, np.take_along_axis(probabilities, order, axis=1)


def flat_names(fields: Mapping[str, Array], labels: Sequence[str]) -> list[str]:
    """The fields' CSV columns, where each label's probability has its own."""
    names: list[str] = []
    for name, values in fields.items():
        prefix = "p" if name == "probabilities" else name
        is_flat = values.ndim == 1 or values.dtype == bool
        names += [name] if is_flat else [f"{prefix}_{label}" for label in labels]
    return names


def _column(
    values: Array, labels: Sequence[str], encode: Callable[[Any], str], missing: str
) -> list[str]:
    if values.dtype.kind == "f":
        return (_many_floats if len(values) >= _MANY_ROWS else _floats)(values, missing)
    # Labels, flags and sets repeat, so each distinct one is encoded once.
    cells = values.tolist()
    if values.ndim == 2:
        cells = list(map(bytes, cells))
        encoded = {cell: encode(list(compress(labels, cell))) for cell in set(cells)}
    else:
        encoded = {cell: encode(cell) for cell in set(cells)}
    return list(map(encoded.__getitem__, cells))


def _floats(values: Array, missing: str) -> list[str]:
    return [FLOAT % cell if math.isfinite(cell) else missing for cell in values.tolist()]


def _many_floats(values: Array, missing: str) -> list[str]:
    """The same in half the time: once a number is rounded, msgspec writes just its digits."""
    with np.errstate(all="ignore"):
        scales = _SCALES[_DECADES.searchsorted(np.abs(values), "right")]
        rounded = (digits := np.rint(scaled := values * scales)) / scales
        # The others have an exponent or no point, or lie too near a half for this rounding.
        is_plain = (np.abs(scaled - digits) < 0.4999) & (rounded != np.rint(rounded))
    texts = msgspec.json.encode(rounded.tolist()).decode()[1:-1].split(",")
    others = np.flatnonzero(~is_plain)
    for at, text in zip(others.tolist(), _floats(values[others], missing), strict=True):
        texts[at] = text
    return texts


def _lines(pieces: Iterable[Piece]) -> list[str]:
    columns = (repeat(piece) if isinstance(piece, str) else piece for piece in pieces)
    return list(map("".join, zip(*columns, strict=False)))


def _json(value: Any) -> str:
    try:
        return _encode_json(value)
    except ValueError:  # NaN or an infinity, which JSON cannot spell
        return _encode_json(
            json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
        )


def csv_cell(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        text = _json(value)
    else:
        text = "" if value is None else str(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def unguarded(cell: Any) -> Any:
    """As it was before `csv_cell` kept a spreadsheet from running it."""
    is_guarded = isinstance(cell, str) and cell[:1] == "'" and _FORMULA.match(cell, 1)
    return cell[1:] if is_guarded else cell


def as_records(
    rows: Sequence[int],
    fields: Mapping[str, Array],
    labels: Sequence[str],
    top_classes: int | None = None,
) -> list[dict[str, Any]]:
    columns = [_plain(values, labels, top_classes) for values in fields.values()]
    names = ("row", *fields)
    return [dict(zip(names, cells, strict=True)) for cells in zip(rows, *columns, strict=True)]


def _plain(values: Array, labels: Sequence[str], top_classes: int | None = None) -> list[Any]:
    if top_classes and values.ndim == 2 and values.dtype != bool:
        return [
            dict(zip((labels[at] for at in order), _plain(top, labels), strict=True))
            for order, top in zip(*top_of(values, top_classes), strict=True)
        ]
    cells: list[Any] = values.tolist()
    if values.ndim == 2 and values.dtype == bool:
        return [list(compress(labels, row)) for row in cells]
    if values.ndim == 2:
        return [dict(zip(labels, _plain(row, labels), strict=True)) for row in values]
    if values.dtype.kind == "f":
        return [float(FLOAT % cell) if math.isfinite(cell) else None for cell in cells]
    return cells
