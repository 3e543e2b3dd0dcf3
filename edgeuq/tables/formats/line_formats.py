"""One value a line: JSON Lines, and plain text."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from edgeuq.errors import RowError
from edgeuq.spelling import option
from edgeuq.tables.formats.lines import Lines
from edgeuq.tables.table import Block, Table

_REMEDY = "Put one whole JSON value on each line"


def read_text_lines(lines: Lines) -> Table:
    def blocks() -> Iterator[Block]:
        while batch := lines.take():
            yield Block([list(filter(str.strip, batch))], {}, lines.fraction_read)

    return Table(None, 1, blocks())


def read_json_lines(lines: Lines) -> Table:
    """Objects give a column for each key of the first rows; bare values give one column."""
    values, broken = _parse(lines)
    first = next((value for value in values if value is not None), None)
    if 0 in broken and not isinstance(first, dict) and len(broken) * 2 > len(values):
        raise RowError(
            f"Row 1: {broken[0]}, or name another format with {option('--input-format')}."
        )
    names = json_names(values)

    def blocks(values: list[Any], broken: dict[int, str]) -> Iterator[Block]:
        while True:
            yield Block(json_columns(values, names, broken), broken, lines.fraction_read)
            if not lines.peek(1):
                return
            values, broken = _parse(lines)

    return Table(names or None, len(names) or 1, blocks(values, broken))


def json_names(values: list[Any]) -> list[str]:
    """Every key, if the first value is an object."""
    first = next((value for value in values if value is not None), None)
    keys = chain.from_iterable(value for value in values if isinstance(value, dict))
    return list(dict.fromkeys(keys)) if isinstance(first, dict) else []


def parse_line(line: str) -> Any:
    """The line's value, or None if it is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _parse(lines: Lines) -> tuple[list[Any], dict[int, str]]:
    batch = list(filter(str.strip, lines.take()))
    values = list(map(parse_line, batch))
    problem = f"it is not valid JSON. {_REMEDY}"
    return values, {
        at: problem
        for at, value in enumerate(values)
        if value is None and batch[at].strip() != "null"
    }


def json_columns(values: list[Any], names: list[str], broken: dict[int, str]) -> list[list[Any]]:
    if not names:
        return [values]
    for at, value in enumerate(values):
        if not isinstance(value, dict):
            broken.setdefault(at, "it is not a JSON object, as the first row is. Make it one")
            values[at] = {}
    return [[value.get(name) for value in values] for name in names]
