"""The rows and labels that a fit or a bench is given, from a file or from memory."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest, Policy
from edgeuq.errors import BadRowError, RowError, warn
from edgeuq.modalities.sources import read_all, read_rows
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.shapes import unseen_categories
from edgeuq.modalities.tabular.values import column_names
from edgeuq.modalities.values import as_named
from edgeuq.runtime.encoded import EncodedRows, draw
from edgeuq.runtime.engine import Engine, Method, warn_of_truncation
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.columns import named_column
from edgeuq.tables.labels import if_a_regressor, label_columns, label_list_cells
from edgeuq.tables.table import Block, show, show_all
from edgeuq.tasks.task import Task, read_open_truth
from edgeuq.uncertainty.groups import numbered
from edgeuq.uncertainty.summary import Draws

# A file; or `(inputs, labels)`, or inputs alone, in any form that `Predictor.score` takes.
GivenRows: TypeAlias = str | os.PathLike[str] | tuple[Any, Any] | Any
# A column's name, or a value for each row, which is the same for rows that belong together.
GivenGroups: TypeAlias = str | Sequence[Any] | Array | None
# Called with a step's name, and the share of it that is done, where known.
ShowStep = Callable[[str, float | None], None]


def file_of(given: GivenRows) -> Path | None:
    return Path(given) if isinstance(given, str | os.PathLike) else None


def name_of_rows(given: GivenRows) -> str:
    return str(file_of(given) or "the given rows")


def with_stored_hop(reading: ReadOptions | None, policy: Policy | None) -> ReadOptions:
    reading = reading or ReadOptions()
    return replace(reading, hop=policy.hop) if policy and reading.hop is None else reading


def read_given(
    given: GivenRows,
    manifest: Manifest,
    reading: ReadOptions | None,
    *,
    labelled: bool = True,
    takes_encoded: bool = True,
    groups: GivenGroups = None,
    is_foreign: bool = False,
) -> Rows:
    """`is_foreign` says that the rows are meant to be unlike those that the model knows."""
    reading, several = with_stored_hop(reading, manifest.policy), manifest.listed_labels
    if path := file_of(given):
        reader = manifest.modality.reader
        rows = read_all(path, reader, reading, labelled=labelled, several=several)
    else:
        rows = _read_memory(given, manifest, reading, labelled, takes_encoded)
    if rows.errors:
        warn(
            f"Skipped {len(rows.errors):,} of the rows in {name_of_rows(given)}. "
            f"{rows.errors[min(rows.errors)]}"
        )
    if groups is not None:
        rows = replace(rows, groups=read_groups(groups, rows, given))
    elif rows.moments is not None and np.ptp(rows.moments["recording"]):
        rows = replace(rows, groups=numbered(rows.moments["recording"]))
    return rows if is_foreign else without_unseen(rows, manifest, given)


def without_unseen(rows: Rows, manifest: Manifest, given: GivenRows) -> Rows:
    """A row with an unknown category is never accepted, so nothing is fitted to it."""
    table = None if isinstance(rows.inputs, EncodedRows) else manifest.table
    if table is None or not (unseen := unseen_categories(rows.inputs, table)):
        return rows
    first = rows.named(BadRowError(min(unseen), f"{unseen[min(unseen)]}."))
    if 2 * len(unseen) > len(rows):
        raise first
    warn(f"Left out {len(unseen):,} of the rows in {name_of_rows(given)}. {first}")
    kept = rows.take(np.delete(np.arange(len(rows)), list(unseen)))
    return replace(kept, groups=None if kept.groups is None else numbered(kept.groups))


def with_groups(
    reading: ReadOptions | None, groups: GivenGroups
) -> tuple[ReadOptions, GivenGroups]:
    """A column may be named in either. No file's column of that name is then read as input."""
    reading = reading or ReadOptions()
    if isinstance(groups, str):
        return replace(reading, group_column=groups), groups
    return reading, reading.group_column if groups is None else groups


def read_with_holdout(
    data: GivenRows,
    holdout: GivenRows | None,
    groups: GivenGroups,
    manifest: Manifest,
    reading: ReadOptions | None,
    *,
    needs_labels: bool = True,
) -> tuple[Rows, Rows | None]:
    """The second by the first's names. Both have a column of groups, but values are the first's."""
    reading, groups = with_groups(reading, groups)
    try:
        rows = read_given(data, manifest, reading, groups=groups)
    except RowError as error:
        if needs_labels or not file_of(data):
            raise
        # An error that is not a label's comes again.
        rows = read_given(data, manifest, reading, labelled=False, groups=groups)
        warn(f"The labels of {name_of_rows(data)} are not used. {error}")
    if holdout is None:
        return rows, None
    named, column = manifest.with_columns(rows.columns), reading.group_column
    return rows, read_given(holdout, named, reading, labelled=needs_labels, groups=column)


def read_groups(groups: str | Sequence[Any] | Array, rows: Rows, given: GivenRows) -> Array:
    cells = _plain(_column(groups, rows, given) if isinstance(groups, str) else groups)
    if not isinstance(cells, list) or len(cells) != len(rows) + len(rows.errors):
        raise RowError(
            f"There are {len(rows) + len(rows.errors):,} rows in {name_of_rows(given)}, but "
            "`groups` does not have one value for each. Give that, or a column's name."
        )
    own = [cells[number - 1] for number in rows.numbers.tolist()]
    names = ["" if cell is None else str(cell).strip() for cell in own]
    for row, name in zip(rows.numbers.tolist(), names, strict=True):
        if name in ("", "nan", "NaT", "<NA>"):
            raise RowError(
                f"Row {row}: its group is missing. Fill it in; a row that stands alone gets a "
                "name of its own.",
                row,
            )
    return numbered(np.array(names))


def _column(name: str, rows: Rows, given: GivenRows) -> Any:
    if name in rows.kept:
        return rows.kept[name]
    inputs = given[0] if isinstance(given, tuple) else given
    if not file_of(given) and (named := as_named(inputs, None)):
        return named.column(named_column(named.names, name, "--group-column"))
    raise RowError(
        f"There is no column {show(name)} in {name_of_rows(given)}. Name the one that says which "
        f"rows belong together with {option('--group-column')}."
    )


def _read_memory(
    given: Any, manifest: Manifest, reading: ReadOptions, labelled: bool, takes_encoded: bool
) -> Rows:
    if isinstance(given, tuple) and (len(given) != 2 or isinstance(given[1], str)):
        raise RowError("A tuple is read as (inputs, labels). Give rows alone as a list.")
    inputs, labels = given if isinstance(given, tuple) else (given, None)
    if not isinstance(inputs, EncodedRows):
        rows = read_rows(inputs, manifest.modality, reading)
        if isinstance(reader := manifest.modality.reader, NumberReader):
            rows = replace(rows, columns=column_names(inputs, reader, reading))
    elif takes_encoded:
        rows = Rows.numbered(inputs)
    else:
        raise RowError("This needs to run the encoder itself. Pass rows that are not encoded.")
    if not len(rows):
        why = rows.errors[min(rows.errors)] if rows.errors else "Pass at least one."
        raise RowError(f"There are no rows. {why}")
    if not labelled or labels is None:
        return rows
    written = as_written(labels, len(rows) + len(rows.errors), manifest.task, manifest.labels)
    return replace(rows, labels=[written[number - 1] for number in rows.numbers.tolist()])


def as_written(labels: Any, count: int, task: Task, names: Sequence[str]) -> list[str]:
    """Labels in memory as a file would hold them. `names` are the model's."""
    if task.lists_labels:
        return several_labels_each(labels, count, names)
    if task.why_not_defer and names:
        return _several_targets_each(labels, count, names)
    return one_label_each(labels, count)


def _several_targets_each(targets: Any, count: int, names: Sequence[str]) -> list[str]:
    """Columns count by name, unless they or the model's targets are only numbered."""
    if named := as_named(targets, None):
        places = list(label_columns(named.names, names, labelled=True).values())
        if not places and not any(all(map(str.isdigit, each)) for each in (names, named.names)):
            raise RowError(
                f"The targets' columns are {show_all(named.names)}. Give one for each of "
                f"{show_all(names)}."
            )
        targets = np.array(list(map(named.column, places or range(len(named.keys)))), object).T
    values = np.asarray(_plain(targets), object)
    if values.shape != (count, len(names)):
        raise RowError(
            f"There are {count:,} rows of {len(names)} targets, but the labels have shape "
            f"{list(values.shape)}. Give each row a number for each of {show_all(names)}."
        )
    return label_list_cells(Block([values.tolist()]), 0, {})


def read_truth(rows: Rows, manifest: Manifest) -> Array | None:
    """The rows' labels as the model's task reads them. None without labels."""
    if rows.labels is None:
        return None
    return manifest.task.read_truth(rows.labels, rows.numbers, manifest.labels).values


def with_truth(rows: Rows, manifest: Manifest) -> Rows:
    """For judging a model, where a label that it lacks counts as a mistake."""
    if rows.labels is None:
        return rows
    truth = read_open_truth(manifest.task, rows.labels, rows.numbers, manifest.labels)
    if names := [name for name in truth.unknown if name]:
        warn(
            f"{len(names):,} of {len(rows):,} rows have a label that the model lacks, and count as "
            f"mistakes: {show_all(list(dict.fromkeys(names)))}."
        )
    return replace(rows, truth=truth.values, unknown=truth.unknown)


def no_labels(given: GivenRows, targets: Sequence[str] = ()) -> RowError:
    remedy = f"Add a column of them, or name theirs with {option('--label-column')}"
    if not file_of(given):
        remedy = "Pass (inputs, labels)"
    elif targets:
        remedy = (
            f"Add a column for each of {show_all(targets)}, or export with their names in "
            f"{option('--labels')}"
        )
    return RowError(f"Found no labels in {name_of_rows(given)}. {remedy}.")


def draw_all(
    engine: Engine, rows: Rows, methods: tuple[Method, ...], views: Sequence[str], step: ShowStep
) -> list[Draws]:
    count, done = len(rows), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        step(f"Encoding {count:,} rows", min(done / count, 1))

    with rows.naming_bad_rows():
        drawn = draw(engine, rows.inputs, methods, views, advance)
    if not isinstance(rows.inputs, EncodedRows):  # whose encoding gave the warning
        warn_of_truncation(engine, len(drawn[0].cut), count)
    return drawn


def one_label_each(labels: Any, count: int) -> list[str]:
    values = np.asarray(labels, object)
    if values.shape not in ((count,), (count, 1)):
        hint = f" {if_a_regressor()}" if values.shape[:1] == (count,) else ""
        raise RowError(
            f"There are {count:,} rows, but the labels have shape {list(values.shape)}. "
            f"Give one name, index or target for each row.{hint}"
        )
    return ["null" if value is None else str(_plain(value)) for value in values.ravel().tolist()]


def several_labels_each(labels: Any, count: int, several: Sequence[str]) -> list[str]:
    cells = _cells(labels, several)
    if len(cells) != count:
        raise RowError(
            f"There are {count:,} rows, but labels for {len(cells):,}. Give a list of names or "
            f"indices for each row, or an array of 0 and 1 of shape [{count}, {len(several)}]."
        )
    return label_list_cells(Block([cells]), 0, {})


def _cells(labels: Any, several: Sequence[str]) -> list[Any]:
    names = list(labels if isinstance(labels, Mapping) else getattr(labels, "columns", ()))
    if own := label_columns([str(name) for name in names], several, labelled=True):
        columns = [_plain(labels[names[at]]) for at in own.values()]
        if all(isinstance(cells, list) and len(cells) == len(columns[0]) for cells in columns):
            return [dict(zip(own, row, strict=True)) for row in zip(*columns, strict=True)]
    if len(names) == 1:
        labels = labels[names[0]]
    elif isinstance(labels, Mapping) or names != list(range(len(names))):
        raise RowError(
            f"The labels' columns are {show_all(names)}. Give one of equal length for each of "
            f"{show_all(several)}."
        )
    labels = labels.toarray() if hasattr(labels, "toarray") else labels  # SciPy's sparse arrays
    rows = _plain(np.asarray(labels) if hasattr(labels, "__array__") else labels)
    if not isinstance(rows, list):
        return [rows]
    if not _are_marks(rows, len(several), is_array=getattr(labels, "ndim", 0) == 2):
        # NaN is how pandas reads an empty cell, which means no label.
        return ["" if isinstance(row, float) and math.isnan(row) else row for row in rows]
    if len(rows[0]) != len(several):
        raise RowError(
            f"The labels have {len(rows[0])} columns of 0 and 1, and the model has "
            f"{len(several)} labels. Give one column for each of {show_all(several)}."
        )
    return [dict(zip(several, row, strict=True)) for row in rows]


def _are_marks(rows: list[Any], width: int, is_array: bool) -> bool:
    """Whether each row is a 0 or a 1 for each label, and not a list of indices."""
    if not all(isinstance(row, list) for row in rows) or len({*map(len, rows)}) != 1:
        return False
    if not all(isinstance(cell, int | float) for row in rows for cell in row):
        return False
    if is_array and len(rows[0]) == width:
        return True
    if not all(cell in (0, 1) for row in rows for cell in row):
        return False
    return any(len({*row}) < len(row) or bool in map(type, row) for row in rows)


def _plain(value: Any) -> Any:
    """With lists for arrays, tuples and sets, and Python's numbers for NumPy's."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        items = [_plain(each) for each in value]
        return sorted(items, key=str) if isinstance(value, Set) else items
    return value


def as_list(given: Any) -> list[Any]:
    """Of an option that may repeat."""
    return list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
