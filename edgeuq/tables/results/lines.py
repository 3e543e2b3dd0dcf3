"""Results as lines of JSON or CSV, and as the plain values that a reader of those would get.

One template formats each row, since that is the fast way.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from edgeuq.arrays import Array

FLOAT = "%.7g"
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
# A spreadsheet may split at semicolons and tabs too, and find a formula behind one.
_NEEDS_QUOTES = re.compile(r'[",;\t\r\n]')
_encode_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str).encode

Column = tuple[str, Sequence[Any]]  # a printf conversion, and its value for each row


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
        self._keys = np.array(list(map(_json, labels)), object) if top_classes else np.empty(0)

    def header(self, results: ResultRows) -> list[str]:
        return []

    def scored(self, results: ResultRows) -> list[str]:
        parts = ['"row": %d']
        columns: list[Sequence[Any]] = [results.rows]

        def member(name: str, column: Column) -> str:
            columns.append(column[1])
            return f"{_json(name).replace('%', '%%')}: {column[0]}"

        parts += [member(name, _each(_json, cells)) for name, cells in results.kept.items()]
        for name, values in results.fields.items():
            if values.ndim == 1 or values.dtype == bool:
                parts.append(member(name, _column(values, self._labels, _json, "null")))
            elif self._top_classes:
                order, top = top_of(values, self._top_classes)
                entries = []
                for keys, column in zip(self._keys[order].T, top.T, strict=True):
                    conversion, cells = _column(column, self._labels, _json, "null")
                    columns += [keys.tolist(), cells]
                    entries.append(f"%s: {conversion}")
                parts.append(f"{_json(name)}: {{{', '.join(entries)}}}")
            else:
                by_label = (
                    member(label, _column(column, self._labels, _json, "null"))
                    for label, column in zip(self._labels, values.T, strict=True)
                )
                parts.append(f"{_json(name)}: {{{', '.join(by_label)}}}")
        return _fill(f"{{{', '.join(parts)}}}", columns)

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
        return [",".join(map(_csv, ["row", *results.kept, *names] + ["error"] * self._skips))]

    def scored(self, results: ResultRows) -> list[str]:
        columns = self._leading(results)
        for values in results.fields.values():
            parts = [values] if values.ndim == 1 or values.dtype == bool else values.T
            columns += [_column(part, self._labels, _csv, "") for part in parts]
        conversions, cells = zip(*columns, strict=True)
        return _fill(",".join(conversions) + "," * self._skips, cells)

    def skipped(self, results: ResultRows, errors: list[str]) -> list[str]:
        conversions, cells = zip(*self._leading(results), _each(_csv, errors), strict=True)
        return _fill(",".join([*conversions[:-1], *[""] * self._field_count, "%s"]), cells)

    def _leading(self, results: ResultRows) -> list[Column]:
        return [("%d", results.rows), *(_each(_csv, cells) for cells in results.kept.values())]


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
) -> Column:
    cells = values.tolist()
    if values.dtype.kind in "iu":
        return "%d", cells
    if values.dtype.kind == "f":
        if math.isfinite(sum(cells)):  # for one row, far quicker than NumPy
            return FLOAT, cells
        return "%s", [FLOAT % cell if math.isfinite(cell) else missing for cell in cells]
    # Labels, flags and sets repeat, so each distinct one is encoded once.
    if values.ndim == 2:
        cells = list(map(bytes, cells))
        encoded = {cell: encode(list(compress(labels, cell))) for cell in set(cells)}
    else:
        encoded = {cell: encode(cell) for cell in set(cells)}
    return "%s", [encoded[cell] for cell in cells]


def _each(encode: Callable[[Any], str], cells: Iterable[Any]) -> Column:
    return "%s", list(map(encode, cells))


def _fill(template: str, columns: Iterable[Sequence[Any]]) -> list[str]:
    return [template % row for row in zip(*columns, strict=True)]


def _json(value: Any) -> str:
    try:
        return _encode_json(value)
    except ValueError:  # NaN or an infinity, which JSON cannot spell
        return _encode_json(
            json.loads(json.dumps(value, default=str), parse_constant=lambda _: None)
        )


def _csv(value: Any) -> str:
    if isinstance(value, bool | list | dict):
        text = _json(value)
    else:
        text = "" if value is None else str(value)
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip(" ")):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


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
