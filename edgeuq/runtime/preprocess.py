"""Choosing the preprocessing that a bundle stores."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import ImageSettings, ModelInput, NumberSettings, Preprocess, TextSettings
from edgeuq.errors import BadRowError, EdgeuqError
from edgeuq.runtime.images import prepare_image
from edgeuq.runtime.numbers import NumberPreprocessor
from edgeuq.runtime.prepared import Prepared, Rows
from edgeuq.runtime.text import TextPreprocessor, text_rows
from edgeuq.tables import Inputs, RowSpec

Preprocessor = Callable[[Any], Prepared]


def make_preprocessor(
    settings: Preprocess, inputs: Sequence[ModelInput], locate: Callable[[str], Path]
) -> Preprocessor:
    if isinstance(settings, TextSettings):
        return TextPreprocessor(locate(settings.tokenizer), settings, inputs)
    if isinstance(settings, NumberSettings):
        return NumberPreprocessor(settings, inputs)
    return lambda images: _prepare_images(images, settings, inputs[0])


def row_spec(settings: Preprocess, inputs: Sequence[ModelInput]) -> RowSpec:
    if isinstance(settings, TextSettings):
        return RowSpec("text", pairs=settings.pairs)
    if isinstance(settings, NumberSettings):
        return RowSpec("numbers", NumberPreprocessor(settings, inputs).row_shape, settings.features)
    return RowSpec("image")


def as_inputs(rows: Any, settings: Preprocess, inputs: Sequence[ModelInput]) -> Inputs:
    """Whatever `score` takes, in the form that a file's rows have."""
    if isinstance(settings, TextSettings):
        return text_rows(rows, settings)
    if isinstance(settings, NumberSettings):
        return NumberPreprocessor(settings, inputs).table(rows)
    return _image_rows(rows)


def _image_rows(images: Any) -> list[Any]:
    alone = isinstance(images, str | os.PathLike) or not hasattr(images, "__iter__")
    if isinstance(images, np.ndarray) and images.ndim in (2, 3):
        alone = images.ndim == 2 or images.shape[2] <= 4
    rows = [images] if alone else images
    return [Path(row) if isinstance(row, str | os.PathLike) else row for row in rows]


def _prepare_images(rows: Any, settings: ImageSettings, item: ModelInput) -> Prepared:
    """Images are decoded a batch at a time, since thousands would not fit in memory."""
    images = _image_rows(rows)

    def decode(position: int) -> Array:
        try:
            return prepare_image(images[position], settings)
        except EdgeuqError as error:
            raise BadRowError(position, str(error)) from error

    def feed(rows: Rows) -> dict[str, Array]:
        pixels = np.stack([decode(int(position)) for position in np.arange(len(images))[rows]])
        # A model of grey images may take them without a channel axis, or flat.
        return {item.name: pixels.reshape(len(pixels), *map(int, item.shape[1:]))}

    return Prepared(len(images), feed)
