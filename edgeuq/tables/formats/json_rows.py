"""Rows in JSON: one value a line, an array of rows, or a table as pandas saves it."""

import json
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from edgeuq.errors import RowError, first_line
from edgeuq.spelling import option
from edgeuq.tables.formats.lines import Lines
from edgeuq.tables.table import BLOCK_ROWS, Block, Table, show

_REMEDY = "Put one whole JSON value on each line"

IsRow = Callable[[list[Any]], bool]  # whether a JSON array is one row of the model's input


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
            columns, late = json_columns(values, names, broken), _late_keys(values, {*names})
            yield Block(columns, broken, lines.fraction_read, late_keys=late)
            if not lines.peek(1):
                return
            values, broken = _parse(lines)

    return Table(names or None, len(names) or 1, blocks(values, broken))


def json_names(values: list[Any]) -> list[str]:
    """Every key, if the first value is an object."""
    first = next((value for value in values if value is not None), None)
    keys = chain.from_iterable(value for value in values if isinstance(value, dict))
    return list(dict.fromkeys(keys)) if isinstance(first, dict) else []


def _late_keys(values: list[Any], names: set[str]) -> dict[str, list[int]]:
    late: dict[str, list[int]] = {}
    for at, value in enumerate(values) if names else ():
        if not names.issuperset(value):
            for key in (key for key in value if key not in names and value[key] is not None):
                late.setdefault(key, []).append(at)
    return late


class RepeatedKeyError(ValueError):
    pass


def whole_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Left alone, `json` keeps the last of a key's values, and drops the others in silence."""
    if len(found := dict(pairs)) < len(pairs):
        for key in (key for key, value in pairs if value is not found[key] and value != found[key]):
            raise RepeatedKeyError(f"it gives the key {show(key)} two values")
    return found


_decode = json.JSONDecoder(object_pairs_hook=whole_object).decode


def parse_line(line: str) -> Any:
    """The line's value, or None if it is not JSON."""
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _parse(lines: Lines) -> tuple[list[Any], dict[int, str]]:
    values: list[Any] = []
    broken = {}
    for at, line in enumerate(filter(str.strip, lines.take())):
        try:
            values.append(_decode(line))
        except RepeatedKeyError as error:
            values.append(parse_line(line))
            broken[at] = f"{error}. Keep one"
        except (ValueError, RecursionError):
            values.append(None)
            broken[at] = f"it is not valid JSON. {_REMEDY}"
    return values, broken


def json_columns(values: list[Any], names: list[str], broken: dict[int, str]) -> list[list[Any]]:
    if not names:
        return [values]
    for at, value in enumerate(values):
        if not isinstance(value, dict):
            broken.setdefault(at, "it is not a JSON object, as the first row is. Make it one")
            values[at] = {}
    return [[value.get(name) for value in values] for name in names]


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
        rows = _rows(_decode(text), is_row)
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
