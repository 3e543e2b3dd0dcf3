"""Any supported data source, as chunks of a model's inputs."""

import io
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np

from edgeuq.errors import EdgeuqError
from edgeuq.tables.chunks import table_chunks
from edgeuq.tables.delimited import allow_long_cells, read_delimited
from edgeuq.tables.images import list_images
from edgeuq.tables.input_formats import format_of_line, stated_format
from edgeuq.tables.line_formats import read_json_lines, read_text_lines
from edgeuq.tables.lines import Lines
from edgeuq.tables.npy import open_npy
from edgeuq.tables.parquet import read_parquet
from edgeuq.tables.rows import Chunk, ReadOptions, RowSpec
from edgeuq.tables.table import Table

_DEFAULTS = ReadOptions()


def read_chunks(
    source: Path | None, spec: RowSpec, options: ReadOptions = _DEFAULTS, *, labelled: bool = False
) -> Generator[Chunk, None, None]:
    """Stream the rows of a file, a folder of images or, for None, standard input.

    Rows that come through a pipe are yielded as soon as no more are waiting.
    """
    name = "standard input" if source is None else str(source)
    folder = Path() if source is None else source if source.is_dir() else source.parent
    is_empty = True
    try:
        with _open_table(source, spec, options) as table:
            for chunk in table_chunks(table, spec, options, labelled, folder) if table else ():
                is_empty = False
                yield chunk
    except OSError as error:
        raise EdgeuqError(
            f"Cannot read {error.filename or name}: {error.strerror or error}. "
            "Check the path and its permissions."
        ) from error
    if is_empty:
        raise EdgeuqError(f"There are no data rows in {name}. Give at least one.")


def read_all(
    source: Path | None,
    spec: RowSpec,
    options: ReadOptions = _DEFAULTS,
    *,
    labelled: bool = True,
    limit: int | None = None,
) -> Chunk:
    """Every row in one chunk, or the rows up to the `limit`-th good one."""
    parts: list[Chunk] = []
    count = 0
    with closing(read_chunks(source, spec, options, labelled=labelled)) as chunks:
        for chunk in chunks:
            parts.append(chunk)
            count += len(chunk.rows)
            if limit is not None and count >= limit:
                break
    errors = {row: why for part in parts for row, why in part.errors.items()}
    if not count:
        raise EdgeuqError(f"Every row was skipped. {errors[min(errors)]}")

    rows = np.concatenate([part.rows for part in parts])[:limit]
    last_row = count + len(errors) if len(rows) == count else int(rows.max(initial=0))
    inputs: list[Any] = [part.inputs for part in parts]
    labels = [label for part in parts for label in part.labels or ()]
    return Chunk(
        rows,
        (np.concatenate(inputs) if spec.kind == "numbers" else list(chain(*inputs)))[:limit],
        None if parts[0].labels is None else labels[:limit],
        {
            name: [cell for part in parts for cell in part.kept[name]][:last_row]
            for name in parts[0].kept
        },
        {row: why for row, why in errors.items() if row <= last_row},
    )


@contextmanager
def _open_table(source: Path | None, spec: RowSpec, options: ReadOptions) -> Iterator[Table | None]:
    """The source's table, or None if the source is blank."""
    form = stated_format(source, options)
    if (form == "images" and spec.kind != "image") or (form == "npy" and spec.kind != "numbers"):
        raise EdgeuqError(
            f"{source} would be read as {form}, but this model takes {spec.kind} input. "
            "Name a data file of that kind."
        )
    if source is None:
        yield _text_table(_standard_input(), form, spec, options)
    elif form == "images":
        yield list_images(source)
    elif form == "npy":
        with open_npy(source, spec) as table:
            yield table
    else:
        with source.open("rb") as stream:
            if form == "parquet":
                yield read_parquet(stream)
            else:
                yield _text_table(stream, form, spec, options)


def _standard_input() -> io.BufferedReader:
    if sys.stdin is None:
        raise EdgeuqError("Standard input is closed. Name a data file.")
    stream = sys.stdin.buffer
    if isinstance(stream, io.BufferedReader):
        return stream
    return io.BufferedReader(cast(io.RawIOBase, stream))


def _text_table(
    stream: io.BufferedReader, form: str | None, spec: RowSpec, options: ReadOptions
) -> Table | None:
    allow_long_cells()
    lines = Lines(stream, options.encoding)
    lines.skip_blank()
    if not (first := lines.peek(1)):
        return None
    form = form or format_of_line(first[0], spec, options)
    if form == "jsonl":
        return read_json_lines(lines)
    if form == "text" and spec.kind != "numbers":
        return read_text_lines(lines)
    return read_delimited(lines, "\t" if form == "tsv" else ",", spec, options)
