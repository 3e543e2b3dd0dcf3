"""A row is a picture."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from edgeuq.modalities.files import FileReader
from edgeuq.modalities.image.pixels import FILTERS, ImagePreprocessor, ImageSettings
from edgeuq.modalities.image.values import IMAGE_NAMES, image_rows
from edgeuq.modalities.modality import Lengths, Locate, ModelInput
from edgeuq.modalities.tensors import made_up_shape, row_width, tensor_faults
from edgeuq.tables import Inputs, ReadOptions

__all__ = ["ImageSettings", "Images"]

_SUFFIXES = (
    ".avif .bmp .gif .jfif .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm .tif .tiff .webp".split()
)
_SUFFIXES += (
    ".dng .heic .heif .jp2 .jxl".split()
)  # each is a bad row, and so is not lost in silence


@dataclass(frozen=True)
class Images:
    settings: ImageSettings
    inputs: Sequence[ModelInput]

    suffixes: ClassVar[Mapping[str, str]] = dict.fromkeys(_SUFFIXES, "images")
    own_options: ClassVar[Collection[str]] = ("frames",)
    # A bad image is only found in its batch, which is then scored again without it.
    rows_at_once: ClassVar[int] = 32
    rows_per_parcel: ClassVar[int] = rows_at_once

    @property
    def reader(self) -> FileReader:
        return FileReader("image", self.suffixes, IMAGE_NAMES)

    @property
    def lengths(self) -> Lengths:
        return Lengths()

    @property
    def files(self) -> dict[str, str]:
        return {}

    def faults(self) -> Iterator[str]:
        yield from tensor_faults(self.inputs, "image")
        settings = self.settings
        if settings.channels not in (1, 3) or settings.resample not in FILTERS:
            yield "its images have unknown channels or an unknown filter"
        sizes = [*settings.size, *(settings.resize_to or ())]
        sizes += [] if settings.resize_shortest is None else [settings.resize_shortest]
        values = settings.channels * math.prod(settings.size)
        if min(sizes) < 1 or len(self.inputs) != 1 or values != row_width(self.inputs):
            yield "its image size does not suit its input"
        lengths = {len(settings.mean), len(settings.std)}
        if not lengths <= {1, settings.channels} or 0 in settings.std:
            yield "its scaling does not suit its images"

    def describe(self) -> str:
        pixels = "; pixels go in as uint8, unscaled" if self.settings.dtype == "uint8" else ""
        return f"an image, brought to {self.settings.size[0]} x {self.settings.size[1]}{pixels}"

    def rows(self, values: Any, options: ReadOptions) -> Inputs:
        return image_rows(values, options, self.settings.channels)

    def made_up_rows(self, rng: "np.random.Generator") -> Inputs:
        shape = made_up_shape((*self.settings.size, self.settings.channels))
        return list(rng.integers(0, 256, shape, np.uint8))

    def preprocessor(self, locate: Locate) -> ImagePreprocessor:
        return ImagePreprocessor(self.settings, self.inputs)
