"""Pictures in a request: a file's bytes, or pixels. A string is never a path here."""

from contextlib import suppress
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError
from edgeuq.modalities.files import FileContent
from edgeuq.modalities.image import Images
from edgeuq.serve.asking import TensorLayout

_MOST_CHANNELS = 4
_SEND = "Send a picture's bytes as the body, or pixels from 0 to 255 as [height][width][channels]"


class ImageRequests:
    takes_files = True

    def tensor(self, modality: Images) -> TensorLayout:
        return TensorLayout("values", "UINT8", (-1, -1, -1, modality.settings.channels))

    def value(self, row: Any, sample_rate: Any) -> FileContent | Array:
        if isinstance(row, bytes):
            return FileContent(row)
        pixels = _as_pixels(row) if isinstance(row, list) else row
        if not isinstance(pixels, np.ndarray) or pixels.dtype not in (np.uint8, np.uint16):
            raise BadRowError(0, f"this is not a picture, and no path or URL is read. {_SEND}.")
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


INPUT = ImageRequests()
