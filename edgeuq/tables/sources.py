"""Which format a data source is in, and opening it as a table."""

import io
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from edgeuq.errors import OptionError, RowError
from edgeuq.spelling import option
from edgeuq.tables.formats.delimited import read_delimited
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import SEARCHED_LINES
from edgeuq.tables.formats.json_rows import is_document, read_json_document, read_json_lines
from edgeuq.tables.formats.lines import Lines, read_text_lines
from edgeuq.tables.formats.parquet import read_parquet
from edgeuq.tables.formats.xlsx import open_xlsx
from edgeuq.tables.reader import RowReader
from edgeuq.tables.rows import ReadOptions
from edgeuq.tables.table import Table

FOLDER = "a folder"
INPUT_FORMATS = ("text", "csv", "tsv", "jsonl", "json", "parquet", "xlsx", "npy")
_SUFFIX_FORMATS = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl"),
    ".json": "json",
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
}
_UNREAD_SUFFIXES = {
    *(".xls", ".xlsb", ".ods", ".zip", ".bz2", ".xz", ".zst", ".pkl", ".pickle", ".pt", ".pdf"),
    *(".feather", ".h5", ".rds", ".rdata"),
}
# An object, or an array of objects or strings. `[Verse 1]` is a text.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|"[^"]*"\s*[,\]]\s*("|$)))')


def stated_format(
    source: Path | None, options: ReadOptions, others: Mapping[str, str]
) -> str | None:
    """By the flag, else the suffix. `others` are the suffixes of files that are not tables."""
    form = options.input_format
    if form is not None and form not in INPUT_FORMATS:
        raise OptionError(
            f"{option('--input-format')} must be one of {', '.join(INPUT_FORMATS)}, not {form}."
        )
    if source is None and form in ("parquet", "xlsx", "npy"):
        raise OptionError(f"The {form} format cannot be read from standard input. Name the file.")
    if source is None or form:
        return form
    if source.is_dir():
        return FOLDER
    suffix = Path(source.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREAD_SUFFIXES:
        raise RowError(f"{suffix} files are not read. Save {source} as CSV, or unpack it.")
    return _SUFFIX_FORMATS.get(suffix) or others.get(suffix)


@contextmanager
def open_table(
    source: Path | None, form: str | None, reader: RowReader, options: ReadOptions
) -> Iterator[Table | None]:
    """The source's table, or None if the source is blank."""
    if source is None:
        yield _table_of_lines(standard_input(), form, reader, options)
    elif form in (None, "text", *_SUFFIX_FORMATS.values()):
        with source.open("rb") as stream:
            if form == "parquet":
                yield read_parquet(stream)
            elif form == "xlsx":
                with open_xlsx(stream, reader, options) as sheet:
                    yield sheet
            else:
                yield _table_of_lines(stream, form, reader, options)
    elif form and (own := reader.open_own(source, form)):
        with own as table:
            yield table
    else:
        raise RowError(
            f"{source} would be read as {form}, but this model takes {reader.noun} input. "
            "Name a data file of that kind."
        )


def standard_input() -> io.BufferedReader:
    if sys.stdin is None:
        raise RowError("Standard input is closed. Name a data file.")
    stream = sys.stdin.buffer
    if isinstance(stream, io.BufferedReader):
        return stream
    return io.BufferedReader(cast(io.RawIOBase, stream))


def _table_of_lines(
    stream: io.BufferedReader, form: str | None, reader: RowReader, options: ReadOptions
) -> Table | None:
    lines = Lines(stream, options.encoding, limited=form != "json")
    tabbed = lines.skip_blank()
    if not (first := lines.peek(SEARCHED_LINES)):
        return None
    if form is None and _JSON_START.match("".join(line[:4096] for line in first[:3])):
        form = "jsonl"
    form = reader.line_format(form, first, options)
    if form in ("json", "jsonl"):
        if is_document(lines, reader.is_row):
            return read_json_document(lines, reader.is_row)
        return read_json_lines(lines)
    if form == "text":
        return read_text_lines(lines)
    layout = reader.layout(first, "\t" if form == "tsv" else ",", options)
    empty = EmptyRows(options.on_error == "skip")
    for number in tabbed if layout.names is None and layout.separator == "\t" else ():
        empty.hold(number)
    return read_delimited(lines, layout, empty)
