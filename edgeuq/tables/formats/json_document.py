"""A file that is one JSON value: an array of rows, or a table as pandas saves it."""

import json
from collections.abc import Callable
from typing import Any

from edgeuq.errors import RowError, first_line
from edgeuq.tables.formats.line_formats import json_columns, json_names, parse_line
from edgeuq.tables.formats.lines import Lines
from edgeuq.tables.table import BLOCK_ROWS, Block, Table

IsRow = Callable[[list[Any]], bool]  # whether a JSON array is one row of the model's input


def is_document(lines: Lines, is_row: IsRow) -> bool:
    """Whether the first line starts the only value, and is not the first row of JSON Lines."""
    first, *following = (line.strip() for line in lines.peek() if line.strip())
    if not first.startswith(("[", "{")):
        return False
    if (value := parse_line(first)) is None:
        goes_on = first.endswith((",", "[")) or first == "{"
        return goes_on or (first.startswith("[") and not any(map(parse_line, following[:1])))
    return not following and _rows(value, is_row) != [value]


def read_json_document(lines: Lines, is_row: IsRow) -> Table:
    text = "\n" * lines.number + "\n".join(map("\n".join, iter(lines.take, [])))
    try:
        rows = _rows(json.loads(text), is_row)
    except (ValueError, RecursionError) as error:
        raise RowError(
            f"The data is not valid JSON: {first_line(error)}. Write one array of rows, or one "
            "whole row on each line."
        ) from error
    names = json_names(rows)

    def block(start: int) -> Block:
        part = rows[start : start + BLOCK_ROWS]
        broken: dict[int, str] = {}
        return Block(json_columns(part, names, broken), broken, (start + len(part)) / len(rows))

    return Table(names or None, len(names) or 1, map(block, range(0, len(rows), BLOCK_ROWS)))


def _rows(value: Any, is_row: IsRow) -> list[Any]:
    if isinstance(value, list):
        return [value] if is_row(value) else value
    if not isinstance(value, dict) or not value:
        return [value]
    data, names = value.get("data", ()), value.get("columns")
    if value.keys() <= {"schema", "data"} and _holds(data, dict):
        return list(data)
    is_split = value.keys() <= {"columns", "index", "data"} and _holds(data, list)
    if is_split and isinstance(names, list) and {*map(len, data)} == {len(names)}:
        return [dict(zip(map(str, names), row, strict=True)) for row in data]
    parts = list(value.values())
    if len(parts) == 1 and _holds(parts[0], dict):  # as in {"reviews": [...]}
        return list(parts[0])
    if _holds(parts, dict) and all(part and part.keys() == parts[0].keys() for part in parts):
        if all(map(str.isdigit, value)) and not all(map(str.isdigit, parts[0])):
            return parts  # by row, then by column
        return [{name: part[key] for name, part in value.items()} for key in parts[0]]
    return [value]


def _holds(items: Any, kind: type) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(x, kind) for x in items)
