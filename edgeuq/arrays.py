"""The array type that signatures share, and how a file of arrays fails to load."""

import zlib
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

from numpy.typing import NDArray

Array = NDArray[Any]  # docstrings give each one's shape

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
