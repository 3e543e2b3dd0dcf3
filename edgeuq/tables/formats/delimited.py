"""CSV and TSV. A stray quote or a ragged row never costs a row silently."""

import re
from collections.abc import Iterator
from itertools import repeat

from edgeuq import limits
from edgeuq.errors import EdgeuqError, RowError, warn
from edgeuq.tables.formats.cells import CsvError, csv_reader
from edgeuq.tables.formats.empty_rows import EmptyRows
from edgeuq.tables.formats.header import Layout
from edgeuq.tables.formats.lines import Lines, row_too_long
from edgeuq.tables.numbers import is_number
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, PlainLines, Table

_QUOTING_REMEDY = 'Put the whole cell in quotes, and double each quote inside it ("")'
_BACKSLASHED = re.compile(r'"(?:[^"]|(?<=\\)")*"')


class _BrokenRow(Exception):
    """A row that cannot be split, though the next one can still be found."""


def read_delimited(lines: Lines, layout: Layout, empty: EmptyRows) -> Table:
    lines.take(layout.lines_above_data)
    blocks = _blocks(lines, layout, empty)
    return Table(layout.names, layout.width, blocks, layout.separator, has_index=layout.has_index)


def _blocks(lines: Lines, layout: Layout, empty: EmptyRows) -> Iterator[Block]:
    while ahead := lines.peek():
        if not empty.held and (plain := _as_plain(ahead, layout)):
            lines.take(len(ahead))
            yield Block(plain, {}, lines.fraction_read)
        else:
            yield _split_row_by_row(lines, layout, empty)


def _as_plain(batch: list[str], layout: Layout) -> PlainLines | None:
    """The fast, common case: every line is a whole row, and none has a quote."""
    separator = layout.separator
    if separator == " ":
        batch = [" ".join(line.split()) for line in batch]
    text = "".join(batch)
    if (
        '"' in text
        or (layout.has_comments and "#" in text)
        or layout.spaced
        or set(map(str.count, batch, repeat(separator))) != {layout.width - 1}
        or not all(map(str.strip, batch, repeat(separator + " \t")))
    ):
        return None
    return PlainLines(batch, separator, layout.width)


def _split_row_by_row(lines: Lines, layout: Layout, empty: EmptyRows) -> Block:
    rows: list[list[str] | list[None]] = []
    broken: dict[int, str] = {}
    nothing = [None] * layout.width
    size = 0
    while lines.waiting and len(rows) < BLOCK_ROWS and size < BLOCK_BYTES:
        line = lines.pop() or ""
        if layout.has_comments and line.startswith("# "):
            continue
        row: list[str] | list[None]
        try:
            cells = _cells(line, lines, layout)
            text = "".join(cells)
            size += len(text)
            if not text.strip() and line != '""':  # how a lone column spells a missing value
                if len(cells) > 1 or layout.width == 1:
                    empty.hold(lines.number)
                continue
            row, why = _fit(cells, layout, lines.number), None
        except _BrokenRow as problem:
            row, why = nothing, str(problem)
        if empty.held:
            broken |= (missing := empty.release(len(rows)))
            rows += [nothing] * len(missing)
        if why:
            broken[len(rows)] = why
        rows.append(row)
    return Block(list(zip(*rows, strict=True)), broken, lines.fraction_read)


def _is_ragged(cells: list[str], layout: Layout) -> bool:
    return len(cells) < layout.width or bool("".join(cells[layout.width :]).strip())


def _fit(cells: list[str], layout: Layout, line: int) -> list[str]:
    if _is_ragged(cells, layout):
        raise _BrokenRow(
            f"line {line} has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, not "
            f"{layout.width}. Add what is missing, or quote any cell that holds "
            f"{layout.separator!r} or a line break"
        )
    return cells[: layout.width]


def _cells(line: str, lines: Lines, layout: Layout) -> list[str]:
    """The cells of the row that starts with `line`, taking more lines if its quotes ask."""
    if layout.separator == " " and '"' not in line:
        return line.split()
    plain = line.split(layout.separator)
    if '"' not in line:
        return [cell.lstrip(" ") for cell in plain] if layout.spaced else plain
    if layout.separator == "\t" and not layout.backslashes:
        # Some programs quote TSV cells and others never do, so a quote may be just a character.
        try:
            cells = _unquote(iter([line.rstrip(" ")]), layout)
            if len(cells) == layout.width or len(plain) != layout.width:
                return cells
            return plain
        except CsvError:
            if len(plain) == layout.width and not _runs_on(line, lines, layout):
                return _without_backslashes(plain) if '\\"' in line else plain
    return _quoted_row(line, lines, layout)


def _without_backslashes(cells: list[str]) -> list[str]:
    """Cells as R's write.table quotes them, if all that hold a quote are of that kind."""
    if not all(_BACKSLASHED.fullmatch(cell) for cell in cells if '"' in cell):
        return cells
    return [cell[1:-1].replace('\\"', '"') if '"' in cell else cell for cell in cells]


def _runs_on(line: str, lines: Lines, layout: Layout) -> bool:
    """Whether a TSV line's last cell opens a quote that a next line, itself no row, continues."""
    last = line.rpartition("\t")[2]
    if not last.startswith('"') or '"' in last[1:].replace('""', ""):
        return False
    following = lines.peek_without_waiting()
    return bool(following) and (layout.width == 1 or following[0].count("\t") != layout.width - 1)


def _quoted_row(line: str, lines: Lines, layout: Layout) -> list[str]:
    start = lines.number
    taken: list[str] = []

    def row_lines(line: str | None) -> Iterator[str]:
        size = quotes = 0
        while line is not None:
            taken.append(line)
            size += len(line) + 1
            if size > limits.MAX_ROW_CHARACTERS + 1:
                raise row_too_long(start)
            line = line.replace('\\"', '""') if layout.backslashes else line
            quotes += line.count('"')
            closed = quotes % 2 == 0 and line.rstrip(" ").endswith('"')
            yield (line.rstrip(" ") if closed else line) + "\n"
            line = lines.pop()

    try:
        cells = _unquote(row_lines(line), layout)
    except CsvError as error:
        if len(taken) == 1:
            raise _BrokenRow(f"line {start} has a stray quote. {_QUOTING_REMEDY}") from error
        raise _unclosed_quote(start, lines.number) from error
    if len(taken) > 1:
        if _is_ragged(cells, layout):
            raise _unclosed_quote(start, lines.number)
        if _look_like_rows(taken, cells, layout):
            lines_are = f"Lines {start} to {lines.number} are one row, as their quotes say"
            if layout.width > 1:
                raise RowError(
                    f"{lines_are}, but each looks like a row of its own. {_QUOTING_REMEDY}. If "
                    "they are one row, save the data as JSON Lines or a workbook."
                )
            # With one column, this is also how every program saves a text of several lines.
            warn(f"{lines_are}. If each is a row of its own, fix the stray quotes.")
    return cells


def _unquote(source: Iterator[str], layout: Layout) -> list[str]:
    spaced = layout.spaced or layout.separator == " "
    reader = csv_reader(source, delimiter=layout.separator, skipinitialspace=spaced, strict=True)
    return next(reader)


def _look_like_rows(taken: list[str], cells: list[str], layout: Layout) -> bool:
    """Whether two stray quotes may have paired up: valid CSV, but not what was meant."""
    for line in taken:
        parts = line.split(layout.separator)
        if len(parts) != len(cells) or not line:
            return False
        for at, (part, cell) in enumerate(zip(parts, cells, strict=True)):
            is_prose = at and part.startswith(" ") and not layout.spaced
            is_prose = is_prose or (" " in part and " " not in cell and "\n" not in cell)
            if is_prose or (cell and not part) or (is_number(cell) and not is_number(part)):
                return False  # a comma in a text, not one before a label or an id
    return True


def _unclosed_quote(start: int, end: int) -> EdgeuqError:
    return RowError(
        f"A quote on line {start} runs on to line {end}, so the rows between cannot be told "
        f"apart. {_QUOTING_REMEDY}."
    )
