"""Any supported data source, as rows of a model's inputs."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, OptionError, RowError
from edgeuq.modalities import MODALITIES
from edgeuq.modalities.modality import Modality
from edgeuq.modalities.recordings import is_recording, sound_windows, table_windows
from edgeuq.modalities.values import SomeRowsBad
from edgeuq.tables import Inputs, ReadOptions, Rows
from edgeuq.tables.conversion import table_chunks
from edgeuq.tables.reader import RowReader
from edgeuq.tables.sheets import at_equal_chances, has_sheets_columns
from edgeuq.tables.sources import open_table, stated_format

_SUFFIXES = {suffix: form for each in MODALITIES.values() for suffix, form in each.suffixes.items()}
_DEFAULTS = ReadOptions()


def read_chunks(
    source: Path | None,
    reader: RowReader,
    options: ReadOptions = _DEFAULTS,
    *,
    labelled: bool = False,
    several: Sequence[str] = (),
) -> Generator[Rows, None, None]:
    """Stream the rows of a file, a folder of images or, for None, standard input.

    Rows that come through a pipe are yielded as soon as no more are waiting. `several` names
    the model's labels, where a row may have any number of them.
    """
    name = "standard input" if source is None else str(source)
    folder = Path() if source is None else source if source.is_dir() else source.parent

    def tabled(form: str | None) -> Iterator[Rows]:
        with open_table(source, form, reader, options) as table:
            if table:
                table = at_equal_chances(table) if labelled and has_sheets_columns(table) else table
                yield from table_chunks(table, reader, options, labelled, folder, several)

    is_empty = True
    try:
        chunks = tabled(form := stated_format(source, options, _SUFFIXES))
        if is_recording(reader, form, options):
            is_sound = reader.window and reader.window.rate
            chunks = (
                sound_windows(chunks, reader, options, name)
                if is_sound
                else table_windows(source, reader, options, labelled, several)
            )
        with closing(cast(Generator[Rows, None, None], chunks)):
            for chunk in chunks:
                is_empty = False
                yield chunk
    except OSError as error:
        raise RowError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error
    if is_empty:
        raise RowError(f"There are no data rows in {name}. Give at least one.")


def read_all(
    source: Path | None,
    reader: RowReader,
    options: ReadOptions = _DEFAULTS,
    *,
    labelled: bool = True,
    several: Sequence[str] = (),
    limit: int | None = None,
) -> Rows:
    """Every row in one chunk, or the rows up to the `limit`-th good one."""
    parts: list[Rows] = []
    count = 0
    with closing(
        read_chunks(source, reader, options, labelled=labelled, several=several)
    ) as chunks:
        for chunk in chunks:
            parts.append(chunk)
            count += len(chunk)
            if limit is not None and count >= limit:
                break
    if any(part.labels is not None for part in parts):  # a folder's recordings may differ in that
        parts = _renumbered([part for part in parts if part.labels is not None])
        count = sum(map(len, parts))
    errors = {row: why for part in parts for row, why in part.errors.items()}
    if not count:
        raise RowError(f"Every row was skipped. {errors[min(errors)]}")

    rows = np.concatenate([part.numbers for part in parts])[:limit]
    last_row = count + len(errors) if len(rows) == count else int(rows.max(initial=0))
    inputs: list[Any] = [part.inputs for part in parts]
    labels = [label for part in parts for label in part.labels or ()]
    return Rows(
        rows,
        (np.concatenate(inputs) if isinstance(inputs[0], np.ndarray) else list(chain(*inputs)))[
            :limit
        ],
        None if parts[0].labels is None else labels[:limit],
        {
            name: [cell for part in parts for cell in part.kept.get(name) or [None] * len(part)][
                :last_row
            ]
            for name in parts[0].kept
        },
        {row: why for row, why in errors.items() if row <= last_row},
        columns=parts[0].columns,
        moments=None
        if parts[0].moments is None
        else np.concatenate([cast(Array, p.moments) for p in parts])[:limit],
    )


def _renumbered(parts: list[Rows]) -> list[Rows]:
    if parts[0].moments is None:
        return parts
    starts = np.cumsum([1, *map(len, parts)]).tolist()
    return [
        replace(part, numbers=np.arange(*ends))
        for part, ends in zip(parts, pairwise(starts), strict=True)
    ]


def read_values(values: Any, modality: Modality, options: ReadOptions = _DEFAULTS) -> Inputs:
    """Whatever `Predictor.score` takes, in the form that a file's rows have."""
    for name in {name for each in MODALITIES.values() for name in each.own_options}:
        if name not in modality.own_options and getattr(options, name) != getattr(_DEFAULTS, name):
            raise OptionError(f"This model takes {modality.reader.noun}. Leave out `{name}`.")
    return modality.rows(values, options)


def read_rows(values: Any, modality: Modality, options: ReadOptions = _DEFAULTS) -> Rows:
    """As `read_values`, but with `on_error="skip"` the bad rows go to `errors`.

    Rows count from 1, as in a file, and none may be left. A fault that shows only when a row is
    prepared, such as a damaged picture, is still to come: `Rows.without` sets that row aside.
    """
    if options.on_error != "skip":
        return Rows.numbered(read_values(values, modality, options))
    return with_bad_rows_skipped(lambda: read_values(values, modality, options))


def with_bad_rows_skipped(read: Callable[[], Inputs]) -> Rows:
    try:
        return Rows.numbered(read())
    except SomeRowsBad as error:
        numbers = np.arange(1, len(error.good) + len(error.reasons) + 1)
        errors = {at + 1: str(BadRowError(at, why)) for at, why in sorted(error.reasons.items())}
        return Rows(np.delete(numbers, list(error.reasons)), error.good, errors=errors)
