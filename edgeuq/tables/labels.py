"""Labels as people write them, one or several a row, and their places among a model's labels."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.spelling import option
from edgeuq.tables.columns import LABEL_NAMES, fold, usual_columns
from edgeuq.tables.numbers import TRUTH_VALUES, as_number
from edgeuq.tables.table import Block, show, show_all

UNKNOWN = -1  # the index of a label that the model lacks
# What pandas, R, spreadsheets and public data sets write where there is no label.
_PLACEHOLDERS = {-1.0, -100.0, "", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"}
_PLACEHOLDERS |= {"none", "nat", "--", "#ref!", "#value!", "#name?", "#div/0!"}
_NUMBERS = re.compile(r"[-+.,\d\seE\[\]]*\d[\s\]]*")  # one, or a list


def match_labels(
    written: Sequence[str], rows: Array, names: Sequence[str], strict: bool = True
) -> Array:
    """Class indices [n] for labels written as names, in any letter case, or as indices.

    Where the model's names are themselves numbers, such as 1 to 5, a number means the name.
    True and False are 1 and 0, unless a class has that name.
    """
    by_key: dict[str | float, list[int]] = {}
    for index, name in enumerate(names):
        by_key.setdefault(_key(name), []).append(index)
    takes_indices = not any(isinstance(key, float) for key in by_key)

    indices: dict[str, int] = {}
    for label in dict.fromkeys(written):
        key = _key(label)
        if isinstance(key, str) and key not in by_key:
            key = TRUTH_VALUES.get(key, key)
        found = by_key.get(key, [])
        found = [index for index in found if names[index] == label.strip()] or found
        if takes_indices and isinstance(key, float) and key.is_integer() and 0 <= key < len(names):
            found = [int(key)]
        if not found and key in _PLACEHOLDERS:
            row = int(rows[written.index(label)])
            raise RowError(
                f"Row {row}: the label is missing, as {show(label)} stands for no value. Fill it "
                "in, or leave the row out.",
                row,
            )
        found = found or ([] if strict else [UNKNOWN])
        if len(found) != 1:
            row = int(rows[written.index(label)])
            start = f"Row {row}: the label {show(label)}"
            if found:
                rivals = show_all([names[index] for index in found])
                raise RowError(f"{start} could be any of {rivals}. Write one of them exactly.", row)
            also = f", or an index from 0 to {len(names) - 1}"
            if not takes_indices:
                also = "; as the model's labels are numbers, none is read as an index"
            hint = f" {if_a_regressor()}" if _NUMBERS.fullmatch(label) else ""
            raise RowError(f"{start} is unknown. Write one of {show_all(names)}{also}.{hint}", row)
        indices[label] = found[0]
    return np.array([indices[label] for label in written], np.int64)


def is_placeholder(label: str, names: Sequence[str]) -> bool:
    """Whether it stands for no value. Without `names` it is a target, which may be any number."""
    if (key := _key(label)) not in _PLACEHOLDERS or (isinstance(key, float) and not names):
        return False
    return key not in map(_key, names)


def if_a_regressor() -> str:
    return f"If the model predicts numbers, export it with {option('--output-kind', 'value')}."


def _key(label: str) -> str | float:
    """What stays of a label when its case, its spacing and a number's spelling are set aside."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())
    number = as_number(text) if any(map(str.isdigit, text)) else None  # `nan` may be a class
    return text if number is None else number


def label_columns(names: Sequence[str], labels: Sequence[str], labelled: bool) -> dict[str, int]:
    """Each label's own column, if every label has one."""
    # A model without names has the labels 0, 1, ..., which is also how pandas names features.
    if all(map(str.isdigit, labels)) and (not labelled or usual_columns(names, LABEL_NAMES)):
        return {}
    exact = {name: at for at, name in enumerate(names)}
    folded = {fold(name): at for at, name in enumerate(names)}
    found = {label: exact.get(label, folded.get(fold(label))) for label in labels}
    places = {label: at for label, at in found.items() if at is not None}
    return places if len(set(places.values())) == len(labels) else {}


def label_list_cells(block: Block, column: int | None, own: Mapping[str, int]) -> list[str]:
    """A text for each row: its cell, or a JSON object of its cells in the labels' own columns."""
    if column is not None:
        return [_as_text(cell) for cell in block.columns[column]]
    by_row = zip(*(block.columns[at] for at in own.values()), strict=True)
    return [_as_text(dict(zip(own, cells, strict=True))) for cells in by_row]


def _as_text(cell: Any) -> str:
    if isinstance(cell, list | dict):
        return json.dumps(cell, default=str)
    return "null" if cell is None else str(cell).strip()
