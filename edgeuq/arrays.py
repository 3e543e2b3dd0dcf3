"""The array type that signatures share, and the ways in which arrays are found unusable."""

import math
import zlib
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # docstrings give each one's shape

_VERY_FEW_VALUES, _FEW_VALUES = 32, 4096

# zipfile raises RuntimeError for an unknown version, compression or encryption.
DAMAGED_FILE = (
    OSError,
    ValueError,
    KeyError,
    EOFError,
    RuntimeError,
    BadZipFile,
    TokenError,
    zlib.error,
)


def sum_of_squares(values: Array) -> float:
    """Screens for NaN, infinity and overflow at once.

    BLAS is the quickest on a few values. On many it wakes threads, which then spin.
    """
    if values.size <= _FEW_VALUES:
        return float(np.vdot(values, values))
    flat = values.ravel("K")
    return float(np.einsum("i,i", flat, flat))


def is_finite(values: Array) -> bool:
    """For floats of up to 32 bits, or of sizes that those hold."""
    if values.size <= _VERY_FEW_VALUES:
        return math.isfinite(sum(values.ravel().tolist()))
    return math.isfinite(sum_of_squares(values)) or bool(np.isfinite(values).all())
