"""Python's CSV parser, with a limit on a cell's length that is not the whole process's."""

import importlib.util
import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast

from edgeuq.limits import MAX_ROW_CHARACTERS

_FOR_NUL = "\ud800"  # half of a surrogate pair, which no decoded text holds


def _own_parser() -> Any:
    """Each instance of the module keeps its own limit."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    spec.loader.exec_module(parser := importlib.util.module_from_spec(spec))
    parser.field_size_limit(2 * MAX_ROW_CHARACTERS)
    return parser


_PARSER = _own_parser()
CsvError: type[Exception] = _PARSER.Error


def csv_reader(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    """It takes a NUL as any other character, which Python 3.10 does not."""
    if sys.version_info >= (3, 11):
        return cast(Iterator[list[str]], _PARSER.reader(lines, **dialect))
    rows = _PARSER.reader((line.replace("\0", _FOR_NUL) for line in lines), **dialect)
    return ([cell.replace(_FOR_NUL, "\0") for cell in row] for row in rows)
