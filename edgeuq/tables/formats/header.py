"""Where a CSV or TSV file's table starts, what separates its cells, and what they are named."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from edgeuq.tables.columns import INDEX_NAME
from edgeuq.tables.formats.cells import csv_reader
from edgeuq.tables.numbers import TRUTH_VALUES, is_number
from edgeuq.tables.rows import ReadOptions

SEARCHED_LINES = 30
# The rarest inside a cell comes first: `1,5;2,5` is two numbers.
SEPARATORS = "\t;|,"


# A first row of bad numbers is still a row, and must not vanish as a header.
_BAD_NUMBER = re.compile(r"[-+($€£]?\d[\d.,\s]*[-)%]?")
_MISSING = {"na", "n/a", "<na>", "null", "none", "?"}
_SHEET_ERROR = re.compile(r"#(N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|###)")
_TRUTH = {"True", "False", "TRUE", "FALSE"}  # in lower case, `true` may well name a column
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Layout:
    separator: str  # a space stands for any run of white space
    names: list[str] | None
    width: int
    lines_above_data: int
    spaced: bool = False  # whether a space follows each separator
    has_index: bool = False  # whether the first column holds row names, under no name of its own
    backslashes: bool = False  # whether a quote inside a cell is written \", as R does
    has_comments: bool = False  # whether a line that starts with "# " is no row


def header_layout(
    lines: list[str], at: int, default: str, is_header: Callable[[list[str]], bool]
) -> Layout | None:
    """The layout if the line at this place is a header, with no more than a title above it."""
    splits = splits_of(lines[at], default)
    if _is_set_out_by_spaces(lines[at : at + 2]):
        splits = [(" ", split_line(lines[at], " "))]
    for separator, cells in splits:
        if is_header(cells) and _is_title(lines[:at], separator, cells):
            return _with_header(lines, separator, at)
    return None


def plain_layout(lines: list[str], default: str, options: ReadOptions) -> Layout:
    """For a header that is not a known one: choosing the columns will say what is missing."""
    separator = _even_separator(lines, default)
    if options.header:
        return _with_header(lines, " " if _is_set_out_by_spaces(lines[:2]) else separator, 0)
    cells = split_line(lines[0], separator)
    rows = [split_line(line, separator) for line in lines]
    # An empty last cell is a column if a row of the same length fills it.
    return Layout(separator, None, max(len(trimmed(r)) for r in rows if len(r) == len(cells)), 0)


def split_line(line: str, separator: str) -> list[str]:
    if separator == " " and '"' not in line:
        return line.split()
    line = line.strip() if separator == " " else line
    reader = csv_reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(reader, [])]


def is_comment(line: str) -> bool:
    return line.startswith("#") and not _SHEET_ERROR.match(line)


def is_all_quoted(line: str) -> bool:
    return '"' in line and not _QUOTED.sub("", line).strip(SEPARATORS + " ")


def splits_of(line: str, default: str = ",") -> list[tuple[str, list[str]]]:
    """Each way to split a line, the likeliest first."""
    splits = [(mark, cells) for mark in SEPARATORS if len(cells := split_line(line, mark)) > 1]
    if len(words := line.split()) > 1 and all(map(_is_value, words)):
        splits.append((" ", words))
    return splits or [(default, split_line(line, default))]


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a separator at the end of the line leaves."""
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=1)]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _is_title(above: list[str], separator: str, header: list[str]) -> bool:
    """Whether the lines above a header are set apart from it, and so cannot be rows."""
    rows = [split_line(line, separator) for line in above if not is_comment(line)]
    filled = list(map(_filled, rows))
    if not any(filled):
        return True
    if not filled[-1]:
        return max(filled) < _filled(header) or not is_data(header)
    # A header with an unnamed column has fewer names than its rows have values, as a title has.
    return max(filled) < _filled(header) and not (is_data(header) and len(rows[-1]) > 1)


def _is_set_out_by_spaces(lines: list[str]) -> bool:
    """Whether a header and its first row have only spaces between cells, as R's have."""
    if len(lines) < 2 or is_comment(lines[0]):
        return False
    header, row = lines[0], lines[1].replace('\\"', "")
    bare = _QUOTED.sub("", header + "\n" + row).partition('"')[0]  # a text may run on
    if any(mark in bare for mark in SEPARATORS):
        return False
    names, cells = split_line(header, " "), split_line(row, " ")
    if is_data(names):
        return False
    if is_all_quoted(header):
        is_named = len(cells) == 2 and (row.startswith('"1" ') or is_all_quoted(row))
        return len(names) > 1 or is_named
    if len(cells) < 2:
        return False
    return len(cells) - len(names) in (0, 1) and 2 * sum(map(_is_value, cells)) > len(cells)


def _with_header(lines: list[str], separator: str, at: int) -> Layout:
    line, below = lines[at], lines[at + 1 :]
    cells = split_line(line, separator)
    names = trimmed(cells)
    spaced = 0 < line.count(separator) == line.count(separator + " ")
    layout = Layout(separator, names, len(names), at + 1, spaced)
    is_quoted = is_all_quoted(line)
    if _has_row_names(below, separator, len(cells), is_quoted):
        layout = replace(layout, names=["", *names], width=len(names) + 1, has_index=True)
    elif len(names) > 1 and INDEX_NAME.fullmatch(names[0]) and below:
        return replace(layout, has_index=any(split_line(below[0], separator)[:1]))
    return replace(layout, backslashes=is_quoted and (layout.has_index or separator == " "))


def _has_row_names(lines: list[str], separator: str, names: int, is_quoted: bool) -> bool:
    """Whether each row starts with a name that the header leaves out, as in R's write.table."""
    if is_quoted and lines and lines[0].startswith('"'):
        text = (line.replace('\\"', '""') + "\n" for line in lines)
        first = next(csv_reader(text, delimiter=separator, skipinitialspace=True))
        return len(first) == names + 1 and bool(first[-1].strip())
    # Without quotes, only counting tells them from a cell that holds the separator.
    rows = [split_line(line, separator) for line in lines if line.strip()]
    if len(rows) < 2 or separator == "," or {*map(len, rows)} != {names + 1}:
        return False
    counts = ([str(at) for at in range(start, start + len(rows))] for start in (0, 1))
    return [row[0] for row in rows] in counts and any(row[-1] for row in rows)


def _even_separator(lines: list[str], default: str) -> str:
    """The default, unless it splits nothing and another splits every line alike."""
    if len(split_line(lines[0], default)) > 1:
        return default
    for separator in SEPARATORS:
        counts = {len(split_line(line, separator)) for line in lines if line.strip()}
        if len(counts) == 1 and counts != {1}:
            return separator
    return default


def _is_value(cell: str) -> bool:
    return is_number(cell) or cell in _TRUTH or cell == "NA"


def is_data(cells: list[str]) -> bool:
    filled = [cell.lower() for cell in cells if cell]
    return (bool(filled) and all(cell in TRUTH_VALUES for cell in filled)) or any(
        _is_value(cell)
        or _BAD_NUMBER.fullmatch(cell)
        or _SHEET_ERROR.match(cell)
        or cell.lower() in _MISSING
        for cell in cells
    )
