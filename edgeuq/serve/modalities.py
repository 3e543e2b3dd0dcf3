"""How each modality's rows travel in a request. A string is never a path here."""

from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, OptionError
from edgeuq.modalities import per_modality
from edgeuq.modalities.audio import Audio
from edgeuq.modalities.image import Images
from edgeuq.modalities.tabular import Tabular
from edgeuq.modalities.tabular.shapes import as_floats
from edgeuq.modalities.text import Text
from edgeuq.tables.numbers import is_number
from edgeuq.tables.table import FileContent, show

_MOST_CHANNELS = 4
_SEND_PICTURE = (
    "Send a picture's bytes as the body, or pixels from 0 to 255 as [height][width][channels]"
)

_SEND_CLIP = "Send a clip's bytes as the body, or a list of samples from -1 to 1 for each clip"

_LONGEST_NUMBER = 100


class TensorLayout(NamedTuple):
    """As the Open Inference Protocol describes one. A size of -1 may be anything."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class RequestInput(Protocol):
    """How one modality's rows travel."""

    takes_files: bool  # whether a request's body may be one row's file
    bytes_a_value: int  # that the copies of a binary tensor take

    @property
    def datatypes(self) -> tuple[str, ...]: ...

    def tensor(self, modality: Any) -> TensorLayout: ...

    def value(self, row: Any, sample_rate: Any, modality: Any) -> Any:
        """From a JSON value, bytes or a tensor's row to what `Modality.rows` takes.

        It never gives anything that would be read as a path. It refuses with a `BadRowError`,
        whose position does not matter.
        """


class TextRequests:
    takes_files = False
    bytes_a_value = 0
    datatypes = ("BYTES",)

    def tensor(self, modality: Text) -> TensorLayout:
        return TensorLayout("text", "BYTES", (-1, -1) if modality.settings.pairs else (-1,))

    def value(self, row: Any, sample_rate: Any, modality: Any) -> Any:
        return [_decoded(text) for text in row] if isinstance(row, np.ndarray) else _decoded(row)


def _decoded(text: Any) -> Any:
    try:
        return text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError:
        raise BadRowError(0, "the text is not UTF-8. Encode it so.") from None


class ImageRequests:
    takes_files = True
    bytes_a_value = 1
    datatypes = ("UINT8",)

    def tensor(self, modality: Images) -> TensorLayout:
        return TensorLayout("values", "UINT8", (-1, -1, -1, modality.settings.channels))

    def value(self, row: Any, sample_rate: Any, modality: Any) -> FileContent | Array:
        if isinstance(row, bytes):
            return FileContent(row)
        pixels = _as_pixels(row) if isinstance(row, list) else row
        if not isinstance(pixels, np.ndarray) or pixels.dtype not in (np.uint8, np.uint16):
            raise BadRowError(
                0, f"this is not a picture, and no path or URL is read. {_SEND_PICTURE}."
            )
        # Where the list of pictures is left out, each line of the one would pass for a grey one.
        if pixels.ndim < 2 or (pixels.ndim == 2 and pixels.shape[1] <= _MOST_CHANNELS):
            raise BadRowError(0, "this is one line of a picture. Put the picture in a list.")
        return pixels


def _as_pixels(row: list[Any]) -> Array | None:
    with suppress(ValueError, TypeError, OverflowError):
        cells = np.array(row, object)
        if set(map(type, cells.ravel())) == {int}:
            return np.array(row, np.uint8)
    return None


class ClipRequests:
    takes_files = True
    bytes_a_value = 1
    datatypes = ("FP32", "INT16")

    def tensor(self, modality: Audio) -> TensorLayout:
        return TensorLayout("values", "FP32", (-1, -1))

    def value(self, row: Any, sample_rate: Any, modality: Any) -> FileContent | dict[str, Any]:
        if isinstance(row, bytes):
            return FileContent(row)
        if isinstance(row, dict):
            row, sample_rate = row.get("array"), row.get("sampling_rate", sample_rate)
        if isinstance(row, list):
            with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
                row = np.array(row, np.float32)
        if not isinstance(row, np.ndarray) or row.dtype.kind not in "fiu":
            raise BadRowError(0, f"this is not a clip, and no path or URL is read. {_SEND_CLIP}.")
        if sample_rate is None:
            raise OptionError(
                'Samples do not say how fast they were recorded. Add "sample_rate", in Hz: '
                'beside "inputs" for /predict, and under "parameters" for /v2.'
            )
        return {"array": row, "sampling_rate": sample_rate}


class NumberRequests:
    takes_files = False
    bytes_a_value = 24
    datatypes = (
        "FP16",
        "FP32",
        "FP64",
        *(f"{u}INT{n}" for u in ("", "U") for n in (8, 16, 32, 64)),
    )

    def tensor(self, modality: Tabular) -> TensorLayout:
        names = (name for each in modality.settings.categories for name in each.names)
        datatype = "FP32" if all(map(is_number, names)) else "BYTES"
        return TensorLayout("values", datatype, (-1, *(n or 1 for n in modality.reader.shape)))

    def value(self, row: Any, sample_rate: Any, modality: Tabular) -> Any:
        if modality.reader.cells:  # its cells are read one by one, so a text may have any length
            return list(map(_decoded, row)) if isinstance(row, np.ndarray) and row.ndim else row
        if isinstance(row, dict):
            return {name: _cell(cell) for name, cell in row.items()}
        if isinstance(numbers := _cell(row), str) and not isinstance(row, str):
            raise BadRowError(0, f"{numbers} is not an array of numbers. Correct it.")
        return numbers


def _cell(cell: Any) -> Any:
    """Never a long text: NumPy would make every cell of the request as wide as that."""
    if isinstance(cell, list | np.ndarray):
        return show(cell) if (numbers := as_floats(cell)) is None else numbers
    return show(cell) if isinstance(cell, str | bytes) and len(cell) > _LONGEST_NUMBER else cell


REQUEST_INPUTS: dict[str, RequestInput] = per_modality(
    text=TextRequests(), image=ImageRequests(), audio=ClipRequests(), numbers=NumberRequests()
)
