"""Reading rows that are files: one, a folder of them, or a table of their paths."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeuq.errors import OptionError, warn
from edgeuq.modalities.one_column import OneColumnReader
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.tables.columns import Columns, sort_columns
from edgeuq.tables.numbers import Problems
from edgeuq.tables.reader import Converter
from edgeuq.tables.sources import FOLDER
from edgeuq.tables.table import Block, Cells, FileContent, Table, show, show_all
from edgeuq.tables.windows import Window

_PATH_NAMES = ("path", "file", "filename", "filepath")
_BLOCK_FILES = 256


class FileReader(OneColumnReader):
    """It only lists the files. Decoding them is the preprocessor's job."""

    def __init__(
        self,
        noun: str,
        suffixes: Mapping[str, str],
        names: Iterable[str],
        window: Window | None = None,
    ) -> None:
        self.noun, self.window = noun, window
        self.usual_names = {*names, *_PATH_NAMES}
        self._suffixes = suffixes

    def open_own(self, source: Path, form: str) -> AbstractContextManager[Table] | None:
        is_ours = form == FOLDER or form in self._suffixes.values()
        return nullcontext(self._table(source)) if is_ours else None

    def columns(self, table: Table, options: ReadOptions, labelled: bool) -> Columns:
        if options.pair_column:
            raise OptionError(f"This model takes no pairs. Leave out {option('--pair-column')}.")
        columns = sort_columns(table, options)
        paths = self.choose_column(table, columns, options)
        columns = replace(columns, kept={"file": paths} | columns.kept)
        return columns.with_inputs([paths], options, labelled)

    def converter(self, first: Block, table: Table, columns: Columns, folder: Path) -> Converter:
        return lambda block: _paths(block.columns[columns.inputs[0]], folder)

    def _table(self, source: Path) -> Table:
        """One file, or a folder's files in name order with their subfolders as labels."""
        files = self._listed(source) if source.is_dir() else [source.name]
        columns = {"file": files}
        if any("/" in file for file in files):
            columns["label"] = [file.partition("/")[0] if "/" in file else "" for file in files]

        def blocks() -> Iterator[Block]:
            for start in range(0, len(files), _BLOCK_FILES):
                end = min(start + _BLOCK_FILES, len(files))
                yield Block([cells[start:end] for cells in columns.values()], {}, end / len(files))

        return Table(list(columns), len(columns), blocks())

    def _listed(self, folder: Path) -> list[str]:
        ours: list[str] = []
        others: list[str] = []
        for path in walk(folder, frozenset()):
            found = ours if path.suffix.lower() in self._suffixes else others
            found.append(path.relative_to(folder).as_posix())
        if others:
            warn(
                f"Left out of {folder}, for want of an {self.noun}'s suffix: {show_all(others, 3)}."
            )
        return ours


def walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    """Files that are not hidden. Links are followed, except back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from walk(path, above | {real}) if path.is_dir() else [path]


def _paths(cells: Cells, folder: Path) -> tuple[list[Any], Problems]:
    paths = [
        cell if isinstance(cell, FileContent) else folder / str(cell or "").strip()
        for cell in map(FileContent.of, cells)
    ]
    return paths, {
        at: (0, f"there is no file {show(path, 200)}. Correct the path")
        for at, path in enumerate(paths)
        # Path.is_file raises on a name that is too long.
        if isinstance(path, Path) and not os.path.isfile(path)  # noqa: PTH113
    }
