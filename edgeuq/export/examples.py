"""`--example`: rows that the model takes, from a file or from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgeuq.arrays import DAMAGED_FILE, Array
from edgeuq.errors import RowError, first_line
from edgeuq.modalities.sources import read_all
from edgeuq.tables import ReadOptions
from edgeuq.tables.reader import RowReader

EXAMPLE_ROWS = 1000  # enough to judge a reduced precision, and few enough to be quick


def example_arrays(example: Any) -> dict[str, Array] | None:
    """The example as named tensors, if it is that rather than a data file or texts."""
    if isinstance(example, str | os.PathLike):
        return _stored_arrays(Path(example)) if Path(example).suffix in (".npy", ".npz") else None
    if isinstance(example, Mapping):
        return {str(name): _array(value) for name, value in example.items()}
    if isinstance(example, tuple) and all(hasattr(each, "shape") for each in example):
        return {str(position): _array(value) for position, value in enumerate(example)}
    if example is None or hasattr(example, "columns"):
        return None
    if isinstance(example, list | tuple) and example and not _are_numbers(example):
        return None
    array = _array(example)
    return {"0": array} if array.dtype.kind in "biuf" else None


def is_given_as_arrays(example: Any) -> bool:
    """Whether it is tensors or arrays in memory, and not a file, a table, texts or pictures."""
    if isinstance(example, str | os.PathLike) or hasattr(example, "columns"):
        return False
    return not isinstance(example, list | tuple) or _are_numbers(example)


def example_rows(example: Any, reader: RowReader, reading: ReadOptions) -> Any:
    if isinstance(example, str | os.PathLike):
        return read_all(Path(example), reader, reading, limit=EXAMPLE_ROWS).inputs
    return example[:EXAMPLE_ROWS]


def _are_numbers(rows: Sequence[Any]) -> bool:
    """Of one shape. Pillow's images are not, nor are pictures or clips of several sizes."""
    if hasattr(first := rows[0], "getbands"):
        return False
    is_numeric = hasattr(first, "shape") or np.asarray(first).dtype.kind in "biuf"
    return is_numeric and len({tuple(np.shape(each)) for each in rows}) == 1


def _array(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value)


def _stored_arrays(path: Path) -> dict[str, Array]:
    try:
        stored = np.load(path, allow_pickle=False, mmap_mode="r")
        if isinstance(stored, np.ndarray):
            return {"0": stored}
        with stored:
            return dict(stored)
    except DAMAGED_FILE as error:
        raise RowError(
            f"Cannot read {path}: {first_line(error)}. Save an array of numbers with numpy.save."
        ) from error
