"""Python values as texts, or pairs of texts."""

from typing import Any

import numpy as np

from edgeuq.errors import BadRowError
from edgeuq.limits import MAX_ROW_CHARACTERS
from edgeuq.modalities.checking import each_checked


def text_rows(texts: Any, pairs: bool) -> list[Any]:
    rows = [texts] if isinstance(texts, str) else texts
    return each_checked(rows, lambda position, row: _checked(position, row, pairs))


def _checked(position: int, row: Any, pairs: bool) -> str | tuple[str, ...]:
    is_pair = isinstance(row, tuple | list | np.ndarray) and len(row) == 2
    texts = tuple(row) if is_pair else (row,)
    for text in texts:
        if not isinstance(text, str):
            found = type(text).__name__
            raise BadRowError(position, f"this model takes text, not {found}. Pass a string.")
        if len(text) > MAX_ROW_CHARACTERS:
            reason = f"the text is over {MAX_ROW_CHARACTERS:,} characters long. Shorten it."
            raise BadRowError(position, reason)
        try:
            text.encode()
        except UnicodeEncodeError:
            reason = "the text is not valid Unicode. Check the encoding that it was read with."
            raise BadRowError(position, reason) from None
    if is_pair and not pairs:
        raise BadRowError(position, "this model takes one text a row, not a pair.")
    return texts if is_pair else texts[0]
