"""Python values as images: paths, Pillow images, or arrays of pixels."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, RowError
from edgeuq.modalities.files import FileReader
from edgeuq.modalities.values import holds_rows, listed, one_column_rows
from edgeuq.tables import ReadOptions
from edgeuq.tables.table import FileContent

IMAGE_NAMES = ("image", "imagepath", "imagefile", "img")

_COLUMNS = FileReader("image", {}, IMAGE_NAMES)
_DEFAULTS = ReadOptions()
_MOST_CHANNELS = 4
_TAKEN = "paths, Pillow images, or uint8 arrays of [height, width, channels]"


class _ReadImages(list[Any]):
    """Checked, and in RGB. Reading them again must not turn their colours back."""


def image_rows(images: Any, options: ReadOptions = _DEFAULTS, channels: int = 3) -> list[Any]:
    """Paths, Pillow images and RGB arrays. `channels` are the model's."""
    if isinstance(images, _ReadImages):
        return images
    images = listed(images, f"{_TAKEN}. An encoded picture opens with PIL.Image.open")
    if isinstance(images, Mapping):
        # An array under a name is one picture, if it can be, and not a column of pixel rows.
        arrays = (part for part in map(_pixels, images.values()) if part is not None)
        is_row = any(part.ndim > 1 and _is_one(part, channels) for part in arrays)
        images = [images] if is_row else images
    elif _is_one(images, channels):
        images = [images]
    check = partial(_checked, options.frames == "bgr")
    return _ReadImages(one_column_rows(images, _COLUMNS, options, check))


def _is_one(images: Any, channels: int) -> bool:
    if isinstance(images, str | os.PathLike) or not holds_rows(images):
        return True
    if (pixels := _pixels(images)) is None or pixels.ndim > 3:
        return False
    if pixels.ndim < 3 or pixels.shape[2] <= _MOST_CHANNELS:
        return True
    if channels > 1 and len(pixels) in (3, 4):
        raise RowError(
            f"An array of {list(pixels.shape)} could be one picture with its channels first, or "
            f"{len(pixels)} grey ones. Pass array.transpose(1, 2, 0) for one, or list(array)."
        )
    return False


def _pixels(value: Any) -> Array | None:
    """An array or a tensor of numbers, as an array."""
    if not hasattr(value, "__array__") or hasattr(value, "iloc") or hasattr(value, "columns"):
        return None
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):  # a tensor on a GPU, or with a gradient
        return None
    return array if array.dtype.kind in "biuf" and array.size else None


def _checked(is_bgr: bool, position: int, row: Any) -> Any:
    row = FileContent.of(row) if isinstance(row, dict) else row
    if isinstance(row, str | os.PathLike):
        return Path(row)
    # Pillow is an extra, and slow to import.
    if isinstance(row, FileContent) or hasattr(row, "getbands"):
        return row
    if (pixels := _pixels(row)) is None:
        found = "None" if row is None else type(row).__name__
        raise BadRowError(position, f"this {found} is not an image. Pass {_TAKEN}.")
    is_picture = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= _MOST_CHANNELS)
    if not is_picture or pixels.dtype not in (np.uint8, np.uint16):
        raise BadRowError(
            position,
            "an image given as an array must be uint8 or uint16, [height, width] or "
            f"[height, width, channels]. This one is {pixels.dtype} {list(pixels.shape)}.",
        )
    if not is_bgr or pixels.ndim == 2 or pixels.shape[2] < 3:
        return pixels
    return pixels[..., ::-1] if pixels.shape[2] == 3 else pixels[..., [2, 1, 0, 3]]
