"""The array type that signatures share. Docstrings give each array's shape."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
