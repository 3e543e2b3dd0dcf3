"""Which format a data source is in: by the flag, else its suffix, else its first line."""

import re
from pathlib import Path

from edgeuq.errors import EdgeuqError
from edgeuq.tables.header import is_plainly_header
from edgeuq.tables.images import IMAGE_SUFFIXES
from edgeuq.tables.rows import ReadOptions, RowSpec

INPUT_FORMATS = ("text", "csv", "tsv", "jsonl", "parquet", "npy")
_SUFFIX_FORMATS = {
    ".csv": "csv",
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".npy", ".npz"], "npy"),
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
}
_UNREAD_SUFFIXES = {".xlsx", ".xls", ".ods", ".zip", ".bz2", ".xz", ".zst", ".pkl", ".pt", ".pdf"}


def stated_format(source: Path | None, options: ReadOptions) -> str | None:
    form = options.input_format
    if form is not None and form not in INPUT_FORMATS:
        raise EdgeuqError(f"--input-format must be one of {', '.join(INPUT_FORMATS)}, not {form}.")
    if source is None and form in ("parquet", "npy"):
        raise EdgeuqError(f"The {form} format cannot be read from standard input. Name the file.")
    if source is None or form:
        return form
    if source.is_dir():
        return "images"
    suffix = Path(source.name.lower().removesuffix(".gz")).suffix
    if suffix in _UNREAD_SUFFIXES:
        raise EdgeuqError(f"{suffix} files are not read. Save {source} as CSV, or unpack it.")
    return _SUFFIX_FORMATS.get(suffix)


def format_of_line(line: str, spec: RowSpec, options: ReadOptions) -> str:
    """The format that a first line shows, where neither a suffix nor a flag gives one."""
    if re.match(r'\s*\{\s*"', line) or (spec.kind == "numbers" and line.lstrip().startswith("[")):
        return "jsonl"
    names_columns = options.text_column or options.pair_column or options.label_column
    if (
        spec.kind == "numbers"
        or names_columns
        or options.keep
        or (options.header and is_plainly_header(line, spec, options))
    ):
        return "tsv" if "\t" in line else "csv"
    return "text"
