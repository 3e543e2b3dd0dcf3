"""Where a CSV or TSV file's table starts, what separates its cells, and what they are named."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass

from edgeuq.tables.numbers import is_number
from edgeuq.tables.rows import ReadOptions

SEARCHED_LINES = 30
# The rarest inside a cell comes first: `1,5;2,5` is two numbers.
SEPARATORS = "\t;|,"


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


def header_layout(lines: list[str], is_header: Callable[[list[str]], bool]) -> Layout | None:
    """The layout if the last of these lines is a header, with no more than a title above it."""
    for separator, cells in splits_of(lines[-1]):
        if is_header(cells) and _is_title(lines[:-1], separator, cells):
            return _with_header(lines[-1], separator, len(lines) - 1)
    return None


def plain_layout(lines: list[str], default: str, options: ReadOptions) -> Layout:
    """For a header that is not a known one: choosing the columns will say what is missing."""
    separator = _even_separator(lines, default)
    if options.header:
        return _with_header(lines[0], separator, 0)
    return Layout(separator, None, len(trimmed(_split(lines[0], separator))), 0)


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    reader = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def splits_of(line: str) -> list[tuple[str, list[str]]]:
    """Each way to split a line, the likeliest first."""
    splits = [(mark, cells) for mark in SEPARATORS if len(cells := _split(line, mark)) > 1]
    if len(words := line.split()) > 1 and all(map(is_number, words)):
        splits.append((" ", words))
    return splits or [(",", _split(line, ","))]


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a separator at the end of the line leaves."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=1)]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_title(above: list[str], separator: str, header: list[str]) -> bool:
    """Whether the lines above a header are set apart from it, and so cannot be rows."""
    filled = [_filled(_split(line, separator)) for line in above if not line.startswith("#")]
    if not filled or max(filled) < _filled(header):
        return True
    return not filled[-1] and not is_data(header)


def _with_header(line: str, separator: str, at: int) -> Layout:
    names = trimmed(_split(line, separator))
    spaced = 0 < line.count(separator) == line.count(separator + " ")
    return Layout(separator, names, len(names), at + 1, spaced)


def _even_separator(lines: list[str], default: str) -> str:
    """The default, unless it splits nothing and another splits every line alike."""
    if len(_split(lines[0], default)) > 1:
        return default
    for separator in SEPARATORS:
        counts = {len(_split(line, separator)) for line in lines if line.strip()}
        if len(counts) == 1 and counts != {1}:
            return separator
    return default


def is_data(cells: list[str]) -> bool:
    return any(
        is_number(cell) or _BAD_NUMBER.fullmatch(cell) or cell.lower() in _MISSING for cell in cells
    )
