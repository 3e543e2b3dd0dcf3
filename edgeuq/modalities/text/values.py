"""Python values as texts, or pairs of texts."""

from functools import partial
from typing import Any

import numpy as np

from edgeuq.errors import BadRowError, RowError
from edgeuq.limits import MAX_ROW_CHARACTERS
from edgeuq.modalities.checking import each_checked
from edgeuq.modalities.named_values import holds_rows, listed, one_column_rows
from edgeuq.modalities.text.reader import TextReader
from edgeuq.tables import ReadOptions

_DEFAULTS = ReadOptions()
_TAKEN = "a string, a list of strings, or a data frame or dicts with a `text` column"


def text_rows(texts: Any, pairs: bool, options: ReadOptions = _DEFAULTS) -> list[Any]:
    check = partial(_checked, pairs)
    texts = texts[()] if isinstance(texts, np.ndarray) and not texts.ndim else texts
    texts = [texts] if isinstance(texts, str) else texts
    if isinstance(texts, list) and texts and isinstance(texts[0], str):
        return each_checked(texts, check)
    texts = listed(texts, _TAKEN)
    if not holds_rows(texts):
        raise RowError(f"This model takes text, not {type(texts).__name__}. Pass {_TAKEN}.")
    return one_column_rows(texts, TextReader(pairs), options, check)


def _checked(pairs: bool, position: int, row: Any) -> str | tuple[str, ...]:
    is_several = isinstance(row, tuple | list) or (isinstance(row, np.ndarray) and row.ndim == 1)
    texts = tuple(row) if is_several and len(row) in (1, 2) else (row,)
    for text in texts:
        if not isinstance(text, str):
            raise BadRowError(position, _not_text(text))
        if len(text) > MAX_ROW_CHARACTERS:
            reason = f"the text is over {MAX_ROW_CHARACTERS:,} characters long. Shorten it."
            raise BadRowError(position, reason)
        try:
            text.encode()
        except UnicodeEncodeError:
            reason = "the text is not valid Unicode. Check the encoding that it was read with."
            raise BadRowError(position, reason) from None
    if len(texts) == 2 and not pairs:
        raise BadRowError(position, "this model takes one text a row, not a pair.")
    return texts if len(texts) == 2 else texts[0]


def _not_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and value != value):
        return f"this model takes text, and it is missing ({value}). Pass a string."
    remedy = "Decode it to a string" if isinstance(value, bytes) else "Pass a string"
    return f"this model takes text, not {type(value).__name__}. {remedy}."
