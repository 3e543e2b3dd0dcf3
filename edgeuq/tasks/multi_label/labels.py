"""From a list of labels as people write one to which labels a row has."""

import ast
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import chain, compress
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.tables.labels import UNKNOWN, match_labels
from edgeuq.tables.table import show

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[\w.+-]+"""
_ARRAY = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))*\s*\]")
_NUMPY_SCALAR = re.compile(rf"\bnp\.(?:\w+\(({_ITEM})\)|(True|False)_)")
_FLAGS = {
    "": False,
    "0": False,
    "0.0": False,
    "false": False,
    "1": True,
    "1.0": True,
    "true": True,
}


def read_label_lists(
    written: Sequence[str], numbers: Array, labels: Sequence[str], strict: bool = True
) -> tuple[Array, Array]:
    """Bool [rows, labels], from `a;b`, a list, or a JSON object with a 0 or 1 for each label.

    Beside it, a label of each row that the model lacks, or "".
    """
    lists = [_names(cell, int(row), labels) for cell, row in zip(written, numbers, strict=True)]
    rows, names = np.repeat(np.arange(len(lists)), list(map(len, lists))), list(chain(*lists))
    places = match_labels(names, numbers[rows], labels, strict)
    truth, unknown = np.zeros((len(lists), len(labels)), bool), np.full(len(lists), "", object)
    truth[rows[places != UNKNOWN], places[places != UNKNOWN]] = True
    unknown[rows[places == UNKNOWN]] = np.array(names, object)[places == UNKNOWN]
    return truth, unknown


def _names(cell: str, row: int, labels: Sequence[str]) -> list[str]:
    if cell in labels:  # it may itself hold a semicolon or a bracket
        return [cell]
    items = _literal(cell, row) if cell.startswith(("[", "(", "{")) else cell.split(";")
    if isinstance(items, dict):
        return [name for name, flag in items.items() if _is_set(flag, name, row)]
    names = [text for item in items if (text := str(item).strip())]
    flags = [_FLAGS.get(name.lower()) for name in names]
    if len(names) != len(labels) or None in flags or len(names) == 1:
        return names
    if len(set(flags)) == len(flags) and names[0][0].isdigit():
        raise RowError(
            f"Row {row}: {show(cell)} could be a 0 or 1 for each label, or the labels' indices. "
            "Write the labels' names, or give each label a column.",
            row,
        )
    return list(compress(labels, flags))


def _literal(cell: str, row: int) -> Any:
    """JSON, or a list or an array as Python prints one, which is how pandas saves it."""
    printed = _NUMPY_SCALAR.sub(r"\1\2", cell)
    if _ARRAY.fullmatch(printed):  # Python would read ['a' 'b'] as the one name 'ab'
        printed = f"[{', '.join(re.findall(_ITEM, printed))}]"
    for parse, text in ((json.loads, cell), (ast.literal_eval, printed)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(found := parse(text), str):
                return [found]
            if isinstance(found, Collection) and ... not in found:  # which stands for many
                return found
    raise RowError(
        f'Row {row}: {show(cell)} is not a list of labels. Write a;b or ["a", "b"].', row
    )


def _is_set(flag: Any, name: str, row: int) -> bool:
    if (is_set := _FLAGS.get(str(flag).strip().lower())) is None:
        raise RowError(
            f"Row {row}, column {show(name)}: {show(flag)} does not say whether the row has this "
            "label. Write 1 or 0.",
            row,
        )
    return is_set
