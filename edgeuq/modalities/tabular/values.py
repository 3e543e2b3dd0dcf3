"""Python values as rows of numbers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import RowError, first_line


def number_rows(rows: Any, row_shape: tuple[int, ...], features: Sequence[str]) -> Array:
    """float64 [rows, numbers]."""
    width = math.prod(row_shape)
    try:
        if features and hasattr(rows, "columns"):  # a data frame, in any column order
            rows = rows[list(features)]
        table = np.asarray(rows, np.float64)
    except (KeyError, TypeError, ValueError) as error:
        raise RowError(
            f"This model takes rows of {width} numbers, but: {first_line(error)}. "
            "Pass an array with one row per input."
        ) from error
    if table.ndim == 2 and table.shape[1] == width:
        return table
    if row_shape not in (table.shape, table.shape[1:]) and table.shape != (0,):
        raise RowError(
            f"This model takes rows of shape {list(row_shape)}, but the input has shape "
            f"{list(table.shape)}. Pass an array of shape {['rows', *row_shape]}."
        )
    return table.reshape(-1, width)
