"""The rows that a fit or a bench is given, from a file or from memory, and all their draws."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import RowError, warn
from edgeuq.modalities.reading import read_all, read_rows
from edgeuq.runtime.encoded import EncodedRows, draw
from edgeuq.runtime.engine.running import Engine, Method, warn_of_truncation
from edgeuq.runtime.given_labels import one_label_each, several_labels_each
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.summary import Draws

# A file; or `(inputs, labels)`, or inputs alone, in any form that `Predictor.score` takes.
GivenRows: TypeAlias = str | os.PathLike[str] | tuple[Any, Any] | Any
# Called with a step's name, and the share of it that is done, where known.
ShowStep = Callable[[str, float | None], None]


def file_of(given: GivenRows) -> Path | None:
    return Path(given) if isinstance(given, str | os.PathLike) else None


def name_of_rows(given: GivenRows) -> str:
    return str(file_of(given) or "the given rows")


def read_given(
    given: GivenRows,
    manifest: Manifest,
    reading: ReadOptions | None,
    *,
    labelled: bool = True,
    takes_encoded: bool = True,
) -> Rows:
    reading, several = reading or ReadOptions(), manifest.listed_labels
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
    return rows


def _read_memory(
    given: Any, manifest: Manifest, reading: ReadOptions, labelled: bool, takes_encoded: bool
) -> Rows:
    if isinstance(given, tuple) and (len(given) != 2 or isinstance(given[1], str)):
        raise RowError("A tuple is read as (inputs, labels). Give rows alone as a list.")
    inputs, labels = given if isinstance(given, tuple) else (given, None)
    if not isinstance(inputs, EncodedRows):
        rows = read_rows(inputs, manifest.modality, reading)
    elif takes_encoded:
        rows = Rows.numbered(inputs)
    else:
        raise RowError("This needs to run the encoder itself. Pass rows that are not encoded.")
    if not len(rows):
        why = rows.errors[min(rows.errors)] if rows.errors else "Pass at least one."
        raise RowError(f"There are no rows. {why}")
    if not labelled or labels is None:
        return rows
    written = as_written(labels, len(rows) + len(rows.errors), manifest.listed_labels)
    return replace(rows, labels=[written[number - 1] for number in rows.numbers.tolist()])


def as_written(labels: Any, count: int, several: Sequence[str] = ()) -> list[str]:
    """Labels in memory as a file would hold them. `several` is as for `read_chunks`."""
    return several_labels_each(labels, count, several) if several else one_label_each(labels, count)


def read_truth(rows: Rows, manifest: Manifest) -> Array | None:
    """The rows' labels as the model's task reads them. None without labels."""
    if rows.labels is None:
        return None
    return manifest.task.read_truth(rows.labels, rows.numbers, manifest.labels)


def require_truth(rows: Rows, manifest: Manifest, given: GivenRows) -> Array:
    if (truth := read_truth(rows, manifest)) is not None:
        return truth
    remedy = (
        f"Add a column of them, or name theirs with {option('--label-column')}"
        if file_of(given)
        else "Pass (inputs, labels)"
    )
    raise RowError(f"Found no labels in {name_of_rows(given)}. {remedy}.")


def draw_all(
    engine: Engine, rows: Rows, methods: tuple[Method, ...], views: Sequence[str], show: ShowStep
) -> list[Draws]:
    count, done = len(rows), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        show(f"Encoding {count:,} rows", min(done / count, 1))

    with rows.naming_bad_rows():
        drawn = draw(engine, rows.inputs, methods, views, advance)
    if not isinstance(rows.inputs, EncodedRows):  # whose encoding gave the warning
        warn_of_truncation(engine, drawn[0].truncated, count)
    return drawn
