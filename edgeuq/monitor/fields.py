"""From saved records back to the arrays that `Scores` held."""

import ast
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain, dropwhile
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import OptionError, RowError
from edgeuq.monitor.logs import Record
from edgeuq.monitor.tasks import Fields
from edgeuq.spelling import option
from edgeuq.tables.labels import is_placeholder, match_labels
from edgeuq.tables.numbers import TRUTH_VALUES, as_number
from edgeuq.tables.results.lines import flat_names
from edgeuq.tables.table import show
from edgeuq.uncertainty.scores import Scores

_FLAGS = TRUTH_VALUES | {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}
_MISSING = {"", "NA", "None", "nan", "<NA>", "NaT"}  # as R saves it, and as pandas holds it
RESULT_FIELDS = inspect.get_annotations(Scores).keys()
_LIMITS = ("--max-error", "--max-miss", "--max-novelty", "--max-width")
# Any other field comes with the method, or with a fit.
_FLAGS_OF_FIELD = {
    **dict.fromkeys(("set", "lower", "upper"), ("--coverage",)),
    **dict.fromkeys(("defer", "defer_reason"), _LIMITS),
    "exit": ("--early-exit",),
}
_MAY_BE_DROPPED = {"probabilities", "defer_reason"}  # for its size, and for being null


def is_blank(cell: Any) -> bool:
    return cell is None or (not isinstance(cell, list | dict) and str(cell) in _MISSING)


def is_error(record: Record) -> bool:
    if is_blank(record.get("error")):
        return False
    own = (cell for name, cell in record.items() if str(name).partition("_")[0] == "prediction")
    return is_blank(record["prediction"]) if "prediction" in record else all(map(is_blank, own))


def is_deferred(record: Record) -> bool:
    return (cell := record.get("defer")) is True or bool(cell and _as_flag(cell))


class ResultReader:
    """`template` has the fields with no rows, and each one's type says how to read it."""

    def __init__(self, template: Fields, manifest: Manifest) -> None:
        self._template, self._labels, self._task = template, manifest.labels, manifest.task
        self._places = {label: at for at, label in enumerate(manifest.labels)}

    def fields(self, records: Sequence[Record], rows: Array) -> dict[str, Array]:
        fields = {}
        for name, empty in self._template.items():
            if name == "probabilities":
                continue
            cells = [record.get(name) for record in records]
            if empty.ndim == 2 and empty.dtype != bool:
                fields[name] = self._by_target(name, records, rows)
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

    def truth(self, cells: Sequence[Any], rows: Array) -> tuple[Array, Array, Array]:
        """The places of the cells that hold a label, those as the task reads them, and for each a
        label that the model lacks, or ""."""
        classes = () if self._task.why_not_defer else self._labels

        def is_given(cell: Any) -> bool:
            if isinstance(cell, str) and not cell.strip():
                return self._task.lists_labels  # where it says that the row has none
            return cell is not None and not is_placeholder(_label_text(cell), classes)

        places = np.flatnonzero([is_given(cell) for cell in cells])
        if not len(places):
            return places, np.zeros(0), np.zeros(0, object)
        written = [_label_text(cells[at]) for at in places.tolist()]
        truth, unknown = self._task.read_truth(written, rows[places], self._labels, strict=False)
        truth = np.column_stack([truth, unknown != ""]) if self._task.lists_labels else truth
        return places, truth, unknown

    def _by_target(self, name: str, records: Sequence[Record], rows: Array) -> Array:
        columns, cells = flat_names({name: self._template[name]}, self._labels), list[Any]()
        for record, row in zip(records, rows, strict=True):
            if not isinstance(own := record.get(name), dict):
                cells += map(record.get, columns)
            elif own.keys() <= self._places.keys():
                cells += map(own.get, self._labels)
            else:
                raise _of_another_model(next(k for k in own if k not in self._places), row)
        return _numbers(name, cells, rows.repeat(len(columns))).reshape(len(rows), len(columns))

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


def _as_finite(cell: Any) -> float | None:
    return number if (number := as_number(str(cell))) is not None and np.isfinite(number) else None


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


def check_names(
    records: Sequence[Record], rows: Array, template: Fields, targets: Sequence[str]
) -> None:
    checked = set()
    for record, row in zip(records, rows.tolist(), strict=True):
        if (names := tuple(record)) in checked:
            continue
        checked.add(names)
        record = _with_whole_fields(record, targets)
        names = tuple(record)
        if "prediction" not in record:
            raise OptionError(
                f"Row {row} is not a result: it has no `prediction`. Give what `edgeuq score` "
                "wrote."
            )
        missing = [name for name in template if name not in {*record, *_MAY_BE_DROPPED}]
        # Kept columns come first, and may have any name.
        own = dropwhile("prediction".__ne__, names)
        extra = [n for n in own if n in RESULT_FIELDS - template.keys() and not is_blank(record[n])]
        # The options are the likelier cause, and early exit changes other fields too.
        for name in sorted(missing + extra, key=lambda name: name not in _FLAGS_OF_FIELD)[:1]:
            has = f"has {'no ' * (name in missing)}`{name}`"
            if name == "novelty":
                raise OptionError(
                    f"Row {row} {has}, so it was scored {'before' if name in missing else 'with'} "
                    "a `fit novelty`, unlike this bundle. Name the bundle as it was then."
                )
            raise misfit(row, has, _FLAGS_OF_FIELD.get(name, ("--method", "--raw")))


def _with_whole_fields(record: Record, targets: Sequence[str]) -> Record:
    """In CSV, a field of several targets is a column for each. The first then stands for it."""
    whole = {f"{name}_{target}": name for name in RESULT_FIELDS for target in targets[:1]}
    return {whole.get(name, name): cell for name, cell in record.items()}


def misfit(row: int, finding: str, flags: Sequence[str]) -> OptionError:
    return OptionError(
        f"Row {row} {finding}, so it does not fit these options. Check "
        f"{' and '.join(map(option, flags))} against what `score` was given, and name the bundle "
        "as it was calibrated then."
    )
