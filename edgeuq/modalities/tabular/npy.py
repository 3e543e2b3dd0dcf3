"""NumPy files, a block at a time and without pickle."""

import io
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, RowError, first_line
from edgeuq.modalities.tabular.shapes import RowShape, check_row_size, column_count, fit_shape
from edgeuq.tables.columns import LABEL_NAMES, WEAK_LABEL_NAMES, fold
from edgeuq.tables.table import BLOCK_BYTES, BLOCK_ROWS, Block, Cells, Table, show, show_all

_HEADER_BYTES = 2**14  # NumPy refuses a longer header, but only after reading it
# Spelled as `fold` leaves them.
_INPUT_NAMES = {"x", "data", "input", "inputs", "features"}
_LISTS_OF_NAMES = {"featurenames", "columns"}
_LABEL_NAMES = LABEL_NAMES | WEAK_LABEL_NAMES


class _StoredArray:
    """Read in order, with plain reads: a memory map's pages would count towards the memory."""

    def __init__(self, stream: IO[bytes], length: int) -> None:
        start = io.BytesIO(stream.read(_HEADER_BYTES))
        is_first = npy_format.read_magic(start) == (1, 0)
        read = npy_format.read_array_header_1_0 if is_first else npy_format.read_array_header_2_0
        self.shape, self._by_column, self.dtype = read(start)
        self._stream = stream
        self._bytes = length - stream.seek(start.tell())
        self._whole: Array | None = None
        self._done = 0

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[1:])

    def check(self, name: str = "The array", may_be_text: bool = False) -> None:
        kinds = {self.dtype[field].base.kind for field in self.dtype.names or ()}
        if not (kinds or {self.dtype.kind}) <= set("biufUS" if may_be_text or kinds else "biuf"):
            remedy = "float32, or texts with astype(str)" if may_be_text or kinds else "float32"
            raise RowError(f"{name} holds {self.dtype}, not real numbers. Save it as {remedy}.")
        needed = math.prod(self.shape) * self.dtype.itemsize
        if self._bytes != needed or min(self.shape, default=0) < 0 or not self.dtype.itemsize:
            # More, as after saving twice to one open file, would be rows lost without a word.
            raise ValueError(
                f"its shape {list(self.shape)} takes {needed:,} bytes, and it has {self._bytes:,}"
            )

    def take(self, count: int) -> Array:
        start, self._done = self._done, self._done + count
        if self._by_column:
            self._whole = self._mapped() if self._whole is None else self._whole
            return self._whole[start : self._done]
        data = self._stream.read(count * self.row_size * self.dtype.itemsize)
        rows = np.frombuffer(data, self.dtype, count * self.row_size)
        return rows.reshape(count, *self.shape[1:])

    def _mapped(self) -> Array:
        """An array in Fortran order, whose rows are not stored together."""
        stream = self._stream
        if isinstance(stream, zipfile.ZipExtFile):
            return np.frombuffer(stream.read(), self.dtype).reshape(self.shape, order="F")
        return np.memmap(stream.name, self.dtype, "r", stream.tell(), self.shape, order="F")


@contextmanager
def open_npy(path: Path, spec: RowShape) -> Iterator[Table]:
    """A table with a column for each array, whose cells are that array's rows."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        file.seek(0)
        with _reading():
            arrays = _members(file) if is_archive else {"": _StoredArray(file, path.stat().st_size)}
            if len(arrays) == 1 and not {*map(fold, arrays)} & {*map(fold, spec.features)} - {"x"}:
                table = _of_one_array(next(iter(arrays.values())), spec)
            else:
                table = _of_several_arrays(arrays, spec)
        yield table


def _members(file: IO[bytes]) -> dict[str, _StoredArray]:
    archive = zipfile.ZipFile(file)
    return {
        each.filename.removesuffix(".npy"): _StoredArray(archive.open(each), each.file_size)
        for each in archive.infolist()
    }


def _of_one_array(array: _StoredArray, spec: RowShape) -> Table:
    array.check(may_be_text=bool(spec.cells.categories))
    if names := array.dtype.names:
        array.shape = array.shape or (1,)
        blocks = (
            Block([_cells(rows[name]) for name in names], {}, fraction)
            for (rows,), fraction in _batches([array])
        )
        return Table(names, len(names), blocks)
    if _is_one_row(array.shape, spec):
        array.shape = (1, *array.shape)
    return Table(None, 1, (Block(rows, {}, fraction) for rows, fraction in _batches([array])))


def _of_several_arrays(arrays: dict[str, _StoredArray], spec: RowShape) -> Table:
    """One array holds the inputs, as in `savez(X=X, y=y)`, or each is one column."""
    inputs = name_of_inputs({name: array.shape for name, array in arrays.items()}, spec)
    columns = _column_names(arrays, inputs) if inputs else None
    if inputs:  # arrays of another length say something about the whole, such as its classes
        length = arrays[inputs].shape[:1]
        arrays = {inputs: arrays[inputs]} | {
            name: array
            for name, array in arrays.items()
            if fold(name) in _LABEL_NAMES
            or (array.shape[:1] == length and fold(name) not in _LISTS_OF_NAMES)
        }
    if len({array.shape[:1] for array in arrays.values()} - {()}) != 1 or not all(
        array.shape for array in arrays.values()
    ):
        shapes = [f"{name} {list(array.shape)}" for name, array in arrays.items()]
        raise RowError(
            f"The arrays differ in length: {show_all(shapes) or 'there are none'}. "
            "Save the inputs as X, and a label for each row as y."
        )
    for name, array in arrays.items():
        array.check(
            f"The array {show(name)}", may_be_text=name != inputs or bool(spec.cells.categories)
        )

    def blocks() -> Iterator[Block]:
        for (first, *others), fraction in _batches(list(arrays.values())):
            leading = first.T.tolist() if columns else [first if inputs else _cells(first)]
            yield Block([*leading, *map(_cells, others)], {}, fraction)

    names = [*columns, *list(arrays)[1:]] if columns else list(arrays)
    return Table(names, len(names), blocks(), whole_rows=0 if inputs and not columns else None)


def name_of_inputs(shapes: Mapping[str, tuple[int, ...]], spec: RowShape) -> str | None:
    """Of the array that holds whole rows; None where each is a column."""
    are_features = spec.features and {*map(fold, shapes)} >= {*map(fold, spec.features)}
    if are_features and all(len(shape) == 1 for shape in shapes.values()):
        return None
    wide = [name for name, shape in shapes.items() if math.prod(shape[1:]) > 1]
    usual = [name for name in shapes if fold(name) in _INPUT_NAMES]
    found = [name for name in usual if name in wide or column_count(spec) == 1]
    found = found or [name for name in wide if fold(name) not in _LABEL_NAMES]
    if len(found) > 1:
        raise RowError(
            f"Several arrays could hold the inputs: {show_all(found)}. "
            "Save the ones to read as X, and any labels as y."
        )
    return found[0] if found else None


def _column_names(arrays: dict[str, _StoredArray], inputs: str) -> list[str] | None:
    """Of the inputs' columns, where an array beside them lists those."""
    for name, array in arrays.items():
        fits = len(array.shape) == 1 and array.shape == arrays[inputs].shape[1:]
        if fits and fold(name) in _LISTS_OF_NAMES:
            array.check(f"The array {show(name)}", may_be_text=True)
            return [str(cell) for cell in _cells(array.take(array.shape[0]))]
    return None


def _batches(arrays: list[_StoredArray]) -> Iterator[tuple[list[Array], float]]:
    """The next rows of each array, and the share that has been read."""
    with _reading():
        total = arrays[0].shape[0]
        check_row_size(sum(array.row_size for array in arrays))
        size = sum(array.row_size * array.dtype.itemsize for array in arrays)
        step = max(1, min(BLOCK_ROWS, BLOCK_BYTES // max(size, 1)))
        for done in range(0, total, step):
            count = min(step, total - done)
            yield [array.take(count) for array in arrays], (done + count) / total


def _cells(rows: Array) -> Cells:
    rows = np.char.decode(rows, "utf-8", "replace") if rows.dtype.kind == "S" else rows
    cells: list[Any] = (rows.ravel() if rows.size == len(rows) else rows).tolist()
    return cells if rows.size == len(rows) or rows.dtype.kind == "U" else rows


def _is_one_row(shape: tuple[int, ...], spec: RowShape) -> bool:
    """Whether an array was saved without its batch axis."""
    if None in spec.shape and len(shape) == len(spec.shape) and fit_shape(shape, spec):
        return True  # one sequence, not many of length 1
    return not shape or (len(shape) <= len(spec.shape) and fit_shape(shape[1:], spec) is None)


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
