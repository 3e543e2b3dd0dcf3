"""Saved results: from a file or a pipe, in blocks, back to the arrays that `Scores` held."""

import ast
import hashlib
import json
import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import RowError, warn
from edgeuq.monitor.state import Bookmark
from edgeuq.monitor.tasks import Fields
from edgeuq.tables.formats.delimited import read_delimited
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import SEARCHED_LINES, header_layout
from edgeuq.tables.formats.json_rows import parse_line
from edgeuq.tables.formats.lines import Lines
from edgeuq.tables.labels import match_labels
from edgeuq.tables.numbers import TRUTH_VALUES, as_number
from edgeuq.tables.results.lines import flat_names
from edgeuq.tables.sources import standard_input
from edgeuq.tables.table import show
from edgeuq.tasks.task import read_open_truth

Record = Mapping[str, Any]

_ROWS_TO_SHOW_A_SLIP = 10  # of fewer, most may truly have a label that the model lacks
_MOST_WARNINGS = 5
_FORMULA_GUARD = re.compile(r"^'(?=[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20])")

_FLAGS = TRUTH_VALUES | {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}
_MISSING = (None, "", "NA")  # the last as R saves it


def read_results(source: Path | None, encoding: str) -> Generator[list[Record], None, None]:
    """Those of a pipe come as soon as no more are waiting. An empty source has none."""
    name = "standard input" if source is None else str(source)
    try:
        with nullcontext(standard_input()) if source is None else source.open("rb") as stream:
            lines = Lines(stream, encoding)
            lines.skip_blank()
            yield from filter(None, _blocks(lines, name))
    except OSError as error:
        raise RowError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error


def read_unread(
    path: Path, encoding: str, name: str, earlier: Bookmark | None
) -> Iterator[tuple[list[Record], Bookmark]]:
    """A file that still begins as it did is read on from the bookmark, and any other anew."""
    if earlier:
        with closing(_marked(path, encoding, name, earlier.results)) as blocks:
            for _, mark in blocks:
                if mark.first != earlier.first or mark.results >= earlier.results:
                    if mark == earlier:
                        yield from blocks
                        return
                    break
    yield from _marked(path, encoding, name, 0)


def _marked(
    path: Path, encoding: str, name: str, cut: int
) -> Generator[tuple[list[Record], Bookmark], None, None]:
    """One of the blocks ends after `cut` results."""
    count, first = 0, ""
    for whole in read_results(path, encoding):
        at = max(cut - count, 0)
        for block in filter(None, (whole[:at], whole[at:])):
            count, first = count + len(block), first or _hash(block[0])
            yield block, Bookmark(name=name, results=count, first=first, last=_hash(block[-1]))


def _hash(record: Record) -> str:
    return hashlib.sha256(ascii(record).encode()).hexdigest()[:16]


def _blocks(lines: Lines, name: str) -> Iterator[list[Record]]:
    if not (ahead := lines.peek(SEARCHED_LINES)):
        return
    passed_over = _PassedOver(name)
    # A log that was rotated by its size may begin within a line.
    if any(line.lstrip().startswith("{") for line in ahead[:2]):
        yield from _json_lines(lines, passed_over)
    else:
        yield from _csv(lines, ahead, name, passed_over)
    passed_over.finish()


def _json_lines(lines: Lines, passed_over: "_PassedOver") -> Iterator[list[Record]]:
    while batch := lines.take():
        block: list[Record] = []
        for number, line in enumerate(batch, lines.number - len(batch) + 1):
            if isinstance(record := parse_line(line), dict):
                block.append(record)
            elif line.strip():
                passed_over.add(f"line {number} is not a JSON object")
        passed_over.check(len(block))
        yield block


def _csv(
    lines: Lines, ahead: Sequence[str], name: str, passed_over: "_PassedOver"
) -> Iterator[list[Record]]:
    found = (header_layout(list(ahead), at, ",", _is_header) for at in range(len(ahead)))
    if (layout := next(filter(None, found), None)) is None or layout.names is None:
        raise RowError(
            f"{name} does not hold results: it begins with {show(ahead[0])}, and has no column "
            "`prediction`. Give the JSON Lines or the CSV that `edgeuq score` wrote, with its "
            "header unchanged."
        )
    names, guard = layout.names, _FORMULA_GUARD.sub
    for block in read_delimited(lines, layout, EmptyRows(False)).blocks:
        records: list[Record] = []
        for at, cells in enumerate(
            zip(*(block.columns[n] for n in range(len(names))), strict=True)
        ):
            if at in block.broken:
                passed_over.add(block.broken[at].partition(". ")[0])
            elif list(cells[1:]) != names[1:]:  # files that were joined repeat their header
                unguarded = (guard("", cell) if cell[:1] == "'" else cell for cell in cells)
                records.append(dict(zip(names, unguarded, strict=True)))
        passed_over.check(len(records))
        yield records


def _is_header(cells: list[str]) -> bool:
    has_targets = "row" in cells and any(cell.startswith("prediction_") for cell in cells)
    return "prediction" in cells or has_targets or {"row", "error"} <= {*cells}


class _PassedOver:
    """A power cut tears a log's line, and that must not end the watch."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._count = self._results = 0
        self._untold: list[str] = []

    def add(self, why: str) -> None:
        self._count += 1
        self._untold += [why] if self._count <= _MOST_WARNINGS else []

    def check(self, results: int) -> None:
        """After each block, with how many results it held."""
        self._results += results
        if self._count > _MOST_WARNINGS + self._results:
            raise self._mostly_other_lines()
        while self._results and self._untold:
            warn(f"In {self._name}, {self._untold.pop(0)}. It is passed over.")

    def finish(self) -> None:
        if self._count and not self._results:
            raise self._mostly_other_lines()
        if self._count > _MOST_WARNINGS:
            warn(f"{self._count:,} lines of {self._name} were passed over in all.")

    def _mostly_other_lines(self) -> RowError:
        example = "".join(f": {why}" for why in self._untold[:1])
        return RowError(
            f"Most of {self._name} is not results{example}. Give one result a line, as "
            "`edgeuq score` writes them."
        )


def is_blank(cell: Any) -> bool:
    """pandas holds a missing cell as NaN."""
    return (isinstance(cell, str | None) and cell in _MISSING) or (
        isinstance(cell, float) and cell != cell
    )


def is_error(record: Record) -> bool:
    if is_blank(record.get("error")):
        return False
    own = (cell for name, cell in record.items() if str(name).partition("_")[0] == "prediction")
    return is_blank(record["prediction"]) if "prediction" in record else all(map(is_blank, own))


class ResultReader:
    """`template` has the fields with no rows, and each one's type says how to read it."""

    def __init__(self, template: Fields, manifest: Manifest) -> None:
        self._template, self._labels, self._task = template, manifest.labels, manifest.task
        self._places = {label: at for at, label in enumerate(manifest.labels)}

    def fields(self, records: Sequence[Record], rows: Array) -> dict[str, Array]:
        fields = {}
        for name, empty in self._template.items():
            cells = [record.get(name) for record in records]
            if empty.ndim == 2 and empty.dtype != bool:
                fields[name] = self._by_label(name, records, rows)
                if name != "probabilities":  # of targets, none of which is ever left out
                    _numbers(name, fields[name].ravel().tolist(), rows.repeat(len(self._labels)))
            elif empty.ndim == 2:
                fields[name] = self._label_lists(_each(_as_list, name, cells, rows), rows)
            elif empty.dtype.kind == "U":
                fields[name] = np.array(self._labels)[self._indices(cells, rows)]
            elif empty.dtype.kind == "O":
                fields[name] = np.array([None if is_blank(c) else str(c) for c in cells], object)
            elif empty.dtype == bool:
                fields[name] = np.array(_each(_as_flag, name, cells, rows), bool)
            else:
                fields[name] = _numbers(name, cells, rows)
        return fields

    def truth(self, cells: Sequence[Any], rows: Array) -> tuple[Array, Array]:
        """The places of the cells that hold a label, and those labels as the task reads them."""

        def is_given(cell: Any) -> bool:
            is_text = isinstance(cell, str)
            # Where a row may have any number of labels, an empty cell says that it has none.
            if is_text and (cell in self._places or (self._task.lists_labels and not cell.strip())):
                return True
            return not is_blank(cell.strip() if is_text else cell)

        places = np.flatnonzero([is_given(cell) for cell in cells])
        if not len(places):
            return places, np.zeros(0)
        written = [_label_text(cells[at]) for at in places.tolist()]
        given = written, rows[places], self._labels
        truth, unknown = (
            read_open_truth(self._task, *given)
            if len(written) >= _ROWS_TO_SHOW_A_SLIP
            else self._task.read_truth(*given, strict=False)
        )
        return places, np.column_stack([truth, unknown != ""]) if self._task.lists_labels else truth

    def _by_label(self, name: str, records: Sequence[Record], rows: Array) -> Array:
        """NaN for a label that is left out, as `top_classes` leaves most."""
        columns = flat_names({name: self._template[name]}, self._labels)
        table = []
        for record, row in zip(records, rows, strict=True):
            if not isinstance(own := record.get(name), dict):
                table.append(list(map(record.get, columns)))
            elif own.keys() <= self._places.keys():
                table.append(list(map(own.get, self._labels)))
            else:
                raise _of_another_model(next(k for k in own if k not in self._places), row)
        with suppress(ValueError, TypeError, OverflowError):
            return np.array(table, np.float64).reshape(len(rows), len(columns))
        cells = [np.nan if is_blank(cell) else cell for cell in chain(*table)]
        values = _each(_as_number, name, cells, rows.repeat(len(columns)))
        return np.reshape(values, (len(rows), len(columns)))

    def _label_lists(self, lists: Sequence[Sequence[Any]], rows: Array) -> Array:
        places = np.repeat(np.arange(len(lists)), list(map(len, lists)))
        members = np.zeros((len(lists), len(self._labels)), bool)
        members[places, self._indices(list(chain(*lists)), rows[places])] = True
        return members

    def _indices(self, cells: Sequence[Any], rows: Array) -> Array:
        """A spreadsheet or pandas may have made the label `1` a number, or `true` a flag."""
        written, places = list(map(str, cells)), dict(self._places)
        for name in (name for name in dict.fromkeys(written) if name not in self._places):
            with suppress(RowError):
                (found,) = match_labels([name], rows[:1], self._labels)
                if as_number(name) in (None, as_number(self._labels[found])):  # not as an index
                    places[name] = found
            if name not in places:
                raise _of_another_model(name, rows[written.index(name)])
        return np.array([places[name] for name in written], np.int64)


def _numbers(name: str, cells: Sequence[Any], rows: Array) -> Array:
    with suppress(ValueError, TypeError, OverflowError):
        if np.isfinite(values := np.array(cells, np.float64).reshape(len(cells))).all():
            return values
    return np.array(_each(_as_finite, name, cells, rows), np.float64)


def _each(read: Callable[[Any], Any], name: str, cells: Sequence[Any], rows: Array) -> list[Any]:
    """`read` gives None for a cell that it cannot read."""
    values = list(map(read, cells))
    for cell, value, row in zip(cells, values, rows.tolist(), strict=True):
        if value is None:
            raise RowError(
                f"Row {row}: its `{name}` cannot be {show(cell)}. Give the results as "
                "`edgeuq score` wrote them.",
                row,
            )
    return values


def _as_number(cell: Any) -> float | None:
    return as_number(str(cell))


def _as_finite(cell: Any) -> float | None:
    return number if (number := _as_number(cell)) is not None and np.isfinite(number) else None


def _as_flag(cell: Any) -> float | None:
    return _FLAGS.get(str(cell).strip().lower())


def _as_list(cell: Any) -> Sequence[Any] | None:
    """In CSV it is JSON, or as Python prints it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return found if isinstance(found := parse(cell), list) else None
    return list(cell) if isinstance(cell, list | tuple | np.ndarray) else None


def _label_text(cell: Any) -> str:
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    return json.dumps(cell, default=str) if isinstance(cell, list | dict) else str(cell).strip()


def _of_another_model(label: Any, row: int) -> RowError:
    return RowError(
        f"Row {row}: this model has no label {show(label)}. Name the bundle that gave these "
        "results.",
        int(row),
    )
