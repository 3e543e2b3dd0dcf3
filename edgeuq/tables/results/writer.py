"""Writing results in input order, to a file that appears whole or to standard output."""

import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.atomic import atomic_file, growing_file
from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.spelling import option
from edgeuq.tables.results.lines import Csv, JsonLines, ResultRows, flat_names
from edgeuq.tables.results.terminal import TerminalTable
from edgeuq.tables.rows import Rows

OUTPUT_FORMATS = ("table", "csv", "jsonl")
_SUFFIX_FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".txt": "table"}
# A file with such a name and JSON Lines inside would fool whatever opens it next.
_MISLEADING_SUFFIXES = {".tsv", ".parquet", ".xlsx", ".npy", ".gz", ".html"}
_TABLE_WIDTH = 100
# What a terminal acts on instead of showing, and the marks that turn a line's direction round.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class ResultWriter:
    def __init__(
        self,
        send: Callable[[str], object],
        form: JsonLines | Csv | TerminalTable,
        labels: Sequence[str],
        origin: Mapping[str, str] | None = None,
    ) -> None:
        """`origin` holds the fields that are the same for every result. A table omits them."""
        self._origin = {} if isinstance(form, TerminalTable) else origin or {}
        self._send = send
        self._form = form
        self._labels = labels
        self._held: list[Rows] = []
        self._started = False

    def write(self, chunk: Rows, fields: Mapping[str, Array]) -> None:
        """Write a chunk's results. Each field has one entry for each good row.

        A chunk without good rows may come with no fields. It is then held back until the
        header can be written, so pass empty arrays where its answer must not wait.
        """
        if not fields and not self._started and self._form.has_header:
            self._held.append(chunk)
            return
        same = {name: np.full(len(chunk), text, object) for name, text in self._origin.items()}
        self._write(chunk, {**fields, **same} if fields else fields)

    def finish(self) -> None:
        if self._held:
            self._write(self._held.pop(), {})

    def _write(self, chunk: Rows, fields: Mapping[str, Array]) -> None:
        scored, skipped = self._part(chunk, fields)
        lines = [] if self._started else self._form.header(scored)
        self._started = True
        while self._held:
            held = self._held.pop(0)
            lines += self._form.skipped(self._part(held, fields)[1], _errors(held))
        body = self._form.scored(scored) if scored.rows else []
        if skipped.rows:
            body += self._form.skipped(skipped, _errors(chunk))
            body = [line for _, line in sorted(zip(scored.rows + skipped.rows, body, strict=True))]
        self._send("\n".join([*lines, *body, ""]))

    def _part(self, chunk: Rows, fields: Mapping[str, Array]) -> tuple[ResultRows, ResultRows]:
        """The chunk's scored rows, and its skipped ones."""
        rows: list[int] = chunk.numbers.tolist()
        kept = self._renamed(chunk.kept, fields)
        texts = _texts(chunk) if isinstance(self._form, TerminalTable) else None
        if not chunk.errors:
            return ResultRows(rows, kept, fields, texts), ResultRows([], {}, {})
        good, bad = chunk.is_good.tolist(), (~chunk.is_good).tolist()
        kept_good = {name: list(compress(cells, good)) for name, cells in kept.items()}
        kept_bad = {name: list(compress(cells, bad)) for name, cells in kept.items()}
        skipped = ResultRows(sorted(chunk.errors), kept_bad, {})
        return ResultRows(rows, kept_good, fields, texts), skipped

    def _renamed(
        self, kept: Mapping[str, list[Any]], fields: Mapping[str, Array]
    ) -> dict[str, list[Any]]:
        """Kept columns, with `input_` before any name that a result field has."""
        if not kept:
            return {}
        reserved = {"row", "error", "prediction", *fields, *flat_names(fields, self._labels)}
        renamed: dict[str, list[Any]] = {}
        for name, cells in kept.items():
            free = name
            while free in reserved or free in renamed or (free != name and free in kept):
                free = f"input_{free}"
            renamed[free] = cells
        return renamed


@contextmanager
def open_results(
    path: Path | None,
    output_format: str | None,
    labels: Sequence[str],
    *,
    skips: bool = False,
    top_classes: int | None = None,
    origin: Mapping[str, str] | None = None,
    is_live: bool = False,
) -> Iterator[ResultWriter]:
    """A writer to `path`, or to standard output. `skips` gives CSV its `error` column.

    The file of `is_live` rows takes its name with the first result, and stays whatever follows.
    """
    name = output_format or ("jsonl" if top_classes and path is None else _default_format(path))
    if top_classes and name in ("csv", "table"):
        why = "CSV has a column for every label" if name == "csv" else "a table shows none of them"
        raise OptionError(
            f"{option('--top-classes')} chooses which probabilities JSON Lines hold, and {why}. "
            "Write .jsonl, or leave it out."
        )
    form: JsonLines | Csv | TerminalTable
    if name == "jsonl":
        form = JsonLines(labels, top_classes)
    elif name == "csv":
        form = Csv(labels, skips)
    elif name == "table":
        room = _TABLE_WIDTH if path else shutil.get_terminal_size((_TABLE_WIDTH, 0)).columns
        form = TerminalTable(labels, min(room, _TABLE_WIDTH))
    else:
        raise OptionError(
            f"{option('--format')} must be one of {', '.join(OUTPUT_FORMATS)}, not {name}."
        )
    with _destination(path, name == "table", is_live) as send:
        writer = ResultWriter(send, form, labels, origin)
        yield writer
        writer.finish()


def _default_format(path: Path | None) -> str:
    if path is None:
        return "table" if sys.stdout.isatty() else "jsonl"
    if (suffix := path.suffix.lower()) in _MISLEADING_SUFFIXES:
        raise OptionError(f"Results cannot be written as {suffix}. End the name in .csv or .jsonl.")
    return _SUFFIX_FORMATS.get(suffix, "jsonl")


@contextmanager
def _destination(
    path: Path | None, for_people: bool, is_live: bool
) -> Iterator[Callable[[str], object]]:
    if path is not None:
        with (growing_file if is_live else atomic_file)(path) as file:
            shown = _spelled_out if file.isatty() else str
            yield lambda text: file.write(shown(text).encode("utf-8", "replace"))
        return

    def send(text: str) -> None:
        encoding = sys.stdout.encoding if for_people else "utf-8"
        text = _spelled_out(text) if sys.stdout.isatty() else text
        try:
            sys.stdout.buffer.write(text.encode(encoding, "replace"))
            sys.stdout.buffer.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise EdgeuqError(
                f"Cannot write to standard output: {error.strerror}. Check where it leads."
            ) from error

    sys.stdout.flush()
    yield send


def _spelled_out(text: str) -> str:
    """In JSON's notation, so that JSON Lines keep their meaning."""
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _errors(chunk: Rows) -> list[str]:
    return [chunk.errors[row] for row in sorted(chunk.errors)]


def _texts(chunk: Rows) -> list[str] | None:
    """The inputs to show in a table. Files are shown by their kept names."""
    if not isinstance(chunk.inputs, list) or chunk.moments is not None:
        return None
    items: Sequence[Any] = chunk.inputs
    if "file" in chunk.kept and all(isinstance(item, Path) for item in items):
        return None
    return [" | ".join(item) if isinstance(item, tuple) else str(item) for item in items]


def as_lines(
    rows: Rows,
    fields: Mapping[str, Array],
    labels: Sequence[str],
    top_classes: int | None,
    stamp: Mapping[str, str],
) -> bytes:
    lines: list[str] = []
    ResultWriter(lines.append, JsonLines(labels, top_classes), labels, stamp).write(rows, fields)
    return "".join(lines).encode(errors="replace")
