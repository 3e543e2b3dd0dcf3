"""NumPy files, a block at a time and without pickle."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, RowError, first_line
from edgeuq.modalities.tabular.shapes import RowShape, check_row_size, fit_shape
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, Table, show_all

_HEADER_BYTES = 2**14  # NumPy refuses a longer header, but only after reading it


@contextmanager
def open_npy(path: Path, spec: RowShape) -> Iterator[Table]:
    """A table of one column, whose cells are the array's rows."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        if not is_archive:
            yield Table(None, 1, _blocks(file, path.stat().st_size, spec))
            return
        with _reading():
            archive = zipfile.ZipFile(file)
            if len(members := archive.namelist()) != 1:
                names = [member.removesuffix(".npy") for member in members]
                raise RowError(
                    f"{path} holds {len(names)} arrays ({show_all(names)}). "
                    "Save the inputs alone, with numpy.save."
                )
            member = archive.open(members[0])
        yield Table(None, 1, _blocks(member, archive.getinfo(members[0]).file_size, spec))


def _blocks(stream: IO[bytes], length: int, spec: RowShape) -> Iterator[Block]:
    # Plain reads, because the pages of a memory map would count towards the process's memory.
    with _reading():
        shape, by_column, dtype = _read_header(stream, length)
        whole = _by_column(stream, shape, dtype) if by_column else None
        if _is_one_row(shape, spec):
            shape = (1, *shape)
            whole = None if whole is None else whole[None]
        total, size = shape[0], math.prod(shape[1:])
        check_row_size(size)
        step = max(1, min(BLOCK_ROWS, BLOCK_BYTES // max(size * dtype.itemsize, 1)))
        for done in range(0, total, step):
            count = min(step, total - done)
            if whole is None:
                data = stream.read(count * size * dtype.itemsize)
                rows = np.frombuffer(data, dtype, count * size).reshape(count, *shape[1:])
            else:
                rows = whole[done : done + count]
            yield Block([rows], {}, (done + count) / total)


def _read_header(stream: IO[bytes], length: int) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the type, which must fill `length` bytes."""
    start = io.BytesIO(stream.read(_HEADER_BYTES))
    if npy_format.read_magic(start) == (1, 0):
        shape, by_column, dtype = npy_format.read_array_header_1_0(start)
    else:
        shape, by_column, dtype = npy_format.read_array_header_2_0(start)
    if dtype.kind not in "biuf":
        raise RowError(f"The array holds {dtype}, not real numbers. Save it as float32.")
    found, needed = length - stream.seek(start.tell()), math.prod(shape) * dtype.itemsize
    if found != needed or min(shape, default=0) < 0:
        # More, as after saving twice to one open file, would be rows lost without a word.
        raise ValueError(f"its shape {list(shape)} takes {needed:,} bytes, and it has {found:,}")
    return shape, by_column, dtype


def _is_one_row(shape: tuple[int, ...], spec: RowShape) -> bool:
    """Whether an array was saved without its batch axis."""
    if None in spec.shape and len(shape) == len(spec.shape) and fit_shape(shape, spec):
        return True  # one sequence, not many of length 1
    return not shape or (len(shape) <= len(spec.shape) and fit_shape(shape[1:], spec) is None)


def _by_column(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array in Fortran order, whose rows are not stored together."""
    if isinstance(stream, zipfile.ZipExtFile):
        return np.frombuffer(stream.read(), dtype).reshape(shape, order="F")
    return np.memmap(stream.name, dtype, "r", stream.tell(), shape, order="F")


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (EdgeuqError, MemoryError):
        raise
    except Exception as error:  # NumPy and zipfile have a dozen kinds for a damaged file
        raise RowError(
            f"The data is not a whole NumPy file: {first_line(error)}. "
            "Write it again with numpy.save."
        ) from error
