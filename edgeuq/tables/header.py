"""Where a CSV or TSV file's table starts, what separates its cells, and what they are named."""

import csv
import re
import warnings
from dataclasses import dataclass

from edgeuq.errors import EdgeuqWarning
from edgeuq.tables.columns import LABEL_NAMES, PAIR_NAMES, fold, input_names
from edgeuq.tables.numbers import is_number
from edgeuq.tables.rows import ReadOptions, RowSpec
from edgeuq.tables.shapes import row_width

SEARCHED_LINES = 30
# The rarest inside a cell comes first: `1,5;2,5` is two numbers.
_SEPARATORS = "\t;|,"
# A first row of bad numbers is still a row, and must not vanish as a header.
_BAD_NUMBER = re.compile(r"[-+($€£]?\d[\d.,\s]*[-)%]?")
_MISSING = {"na", "n/a", "null", "none", "?"}


@dataclass(frozen=True)
class Layout:
    separator: str  # a space stands for any run of white space
    names: list[str] | None
    width: int
    lines_above_data: int
    spaced: bool = False  # whether a space follows each separator


def find_layout(lines: list[str], default: str, spec: RowSpec, options: ReadOptions) -> Layout:
    """The layout of a file that starts with `lines`. One line is enough to decide."""
    for at, line in enumerate(lines):
        splits = _splits(line)
        if options.header:
            for separator, cells in splits:
                if _is_header(cells, spec, options) and _is_title(lines[:at], separator, cells):
                    return _with_header(line, separator, at)
        if spec.kind == "numbers" and not line.startswith("#"):
            if layout := _without_header(lines[: at + 1], splits, spec, options):
                return layout
            if any(_is_data(cells) for _, cells in splits):
                break
    separator = _even_separator(lines, default)
    if options.header:  # not one that we know: choosing the columns will say what is missing
        return _with_header(lines[0], separator, 0)
    return Layout(separator, None, len(_trim(_split(lines[0], separator))), 0)


def is_plainly_header(line: str, spec: RowSpec, options: ReadOptions) -> bool:
    """Whether a line that might be prose names a usual input column beside others."""
    wanted = input_names(spec, options)
    known = {*wanted, *LABEL_NAMES, *PAIR_NAMES.values(), "id", "idx"}
    for _, cells in _splits(line):
        names = [fold(cell) for cell in cells]
        if len(_trim(cells)) > 1 and wanted.intersection(names):
            all_identifiers = re.fullmatch(r'[\w"\t;|,-]+', line.strip())
            if all_identifiers or len(known.intersection(names)) > 1:
                return True
    return False


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def _splits(line: str) -> list[tuple[str, list[str]]]:
    """Each way to split a line, the likeliest first."""
    splits = [(mark, cells) for mark in _SEPARATORS if len(cells := _split(line, mark)) > 1]
    if len(words := line.split()) > 1 and all(map(is_number, words)):
        splits.append((" ", words))
    return splits or [(",", _split(line, ","))]


def _trim(cells: list[str]) -> list[str]:
    """Without the empty cells that a separator at the end of the line leaves."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=1)]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_data(cells: list[str]) -> bool:
    return any(
        is_number(cell) or _BAD_NUMBER.fullmatch(cell) or cell.lower() in _MISSING for cell in cells
    )


def _is_header(cells: list[str], spec: RowSpec, options: ReadOptions) -> bool:
    names = set(map(fold, cells))
    if spec.kind != "numbers":
        return bool(names & input_names(spec, options))
    if spec.features and names.issuperset(map(fold, spec.features)):
        return True
    width = row_width(spec) or 1
    if not _is_data(cells):
        return not spec.features and len(names - {""}) >= width
    # pandas numbers the columns that have no name: `,0,1,2` or `0,1,2,label`.
    others = {fold(cell) for cell in cells if not is_number(cell)}
    allowed = {"", *LABEL_NAMES, *map(fold, [*options.keep, options.label_column or ""])}
    counts_up = _counts_up([cell for cell in cells if is_number(cell)], width)
    return counts_up and others <= allowed and bool(others - {""} or not cells[0])


def _counts_up(cells: list[str], width: int) -> bool:
    return len(cells) == width > 1 and all(cell == str(at) for at, cell in enumerate(cells))


def _is_title(above: list[str], separator: str, header: list[str]) -> bool:
    """Whether the lines above a header are set apart from it, and so cannot be rows."""
    filled = [_filled(_split(line, separator)) for line in above if not line.startswith("#")]
    if not filled or max(filled) < _filled(header):
        return True
    return not filled[-1] and not _is_data(header)


def _with_header(line: str, separator: str, at: int) -> Layout:
    names = _trim(_split(line, separator))
    spaced = 0 < line.count(separator) == line.count(separator + " ")
    return Layout(separator, names, len(names), at + 1, spaced)


def _without_header(
    lines: list[str], splits: list[tuple[str, list[str]]], spec: RowSpec, options: ReadOptions
) -> Layout | None:
    """The layout if the last line is a row of numbers, with only comments above it."""
    if any(line.strip(_SEPARATORS + " ") and not line.startswith("#") for line in lines[:-1]):
        return None
    width = row_width(spec)
    for separator, cells in splits:
        if _is_data(cells):
            if options.header and _counts_up(cells, len(cells)):
                warnings.warn(
                    "The first line (0, 1, ...) is scored as a row, but may be a header that "
                    "pandas wrote. If so, remove it; if not, --no-header silences this.",
                    EdgeuqWarning,
                    stacklevel=2,
                )
            count = len(cells if len(cells) == width else _trim(cells))
            return Layout(separator, None, count, len(lines) - 1)
    return None


def _even_separator(lines: list[str], default: str) -> str:
    """The default, unless it splits nothing and another splits every line alike."""
    if len(_split(lines[0], default)) > 1:
        return default
    for separator in _SEPARATORS:
        counts = {len(_split(line, separator)) for line in lines if line.strip()}
        if len(counts) == 1 and counts != {1}:
            return separator
    return default
