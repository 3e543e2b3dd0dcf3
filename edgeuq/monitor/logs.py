"""Saved results: from a file or a pipe, as blocks of records."""

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from edgeuq.errors import RowError, warn
from edgeuq.tables.formats.delimited import read_delimited
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import SEARCHED_LINES, header_layout
from edgeuq.tables.formats.json_rows import parse_line
from edgeuq.tables.formats.lines import Lines
from edgeuq.tables.results.lines import unguarded
from edgeuq.tables.sources import standard_input
from edgeuq.tables.table import show

Record = Mapping[str, Any]
FilePath = str | os.PathLike[str]

_MOST_WARNINGS = 5


def as_paths(given: FilePath | Sequence[FilePath] | None) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given or ()))


def read_results(
    source: Path | None, encoding: str, may_grow: bool = False
) -> Generator[list[Record], None, None]:
    """Those of a pipe come as soon as no more are waiting. An empty source has none.

    If it `may_grow`, a last line without an end is left for later, unless JSON shows it whole.
    """
    name = "standard input" if source is None else str(source)
    try:
        with nullcontext(standard_input()) if source is None else source.open("rb") as stream:
            waits = may_grow and stream.peek(1)[:1] not in (b"{", b"\x1f")  # or gzip
            lines = Lines(stream, encoding, ended_only=waits)
            lines.skip_blank()
            yield from filter(None, _blocks(lines, name))
    except OSError as error:
        raise RowError(f"Cannot read {name}: {error.strerror or error}. Check the path.") from error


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
    names = layout.names
    blocks = read_delimited(lines, layout, EmptyRows(False)).blocks
    for block in (each for each in blocks if each.row_count):
        records: list[Record] = []
        for at, cells in enumerate(
            zip(*(block.columns[n] for n in range(len(names))), strict=True)
        ):
            if at in block.broken:
                passed_over.add(block.broken[at].partition(". ")[0])
            elif list(cells[1:]) != names[1:]:  # files that were joined repeat their header
                records.append(dict(zip(names, map(unguarded, cells), strict=True)))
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
