"""From an image to a model's input, with Pillow alone."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, EdgeuqError, RowError, first_line, needs_extra
from edgeuq.limits import MAX_IMAGE_PIXELS
from edgeuq.modalities.image.depth import (
    Bits,
    DepthError,
    eight_bits,
    stored_depth,
    with_eight_bits,
)
from edgeuq.modalities.image.values import image_rows
from edgeuq.modalities.modality import ModelInput, Positions, Prepared, Preprocess
from edgeuq.modalities.statistics import SHORTEST_SIGNAL, InputStatistics, OwnValues, Signals
from edgeuq.modalities.tensors import TensorPreprocessor
from edgeuq.tables.table import FileContent

if TYPE_CHECKING:
    from PIL.Image import Image

# Pillow knows many more, and starts another program for some.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_ORIENTATION = 0x0112  # of EXIF


FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
BACKGROUNDS = ("white", "black")

Transparency = Literal["white", "black", "ignore"]  # `ignore` reads the colour under the alpha
Rounding = Literal["down", "nearest"]


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Preprocess):
    kind: Literal["image"] = "image"
    size: tuple[int, int]  # the final height and width
    resize_shortest: int | None = None  # resize the shorter edge to this, then crop the centre
    resize_to: tuple[int, int] | None = None  # resize to this, then crop the centre
    resample: str = "bilinear"
    channels: int = 3
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    crop_rounding: Rounding = "down"
    transparency: Transparency = "white"
    upright: bool = True  # whether a photo is turned as its EXIF tag says
    colours: Literal["rgb", "bgr"] = "rgb"  # the model's order, and that of mean and std
    channels_last: bool = False
    dtype: Literal["float32", "uint8"] = "float32"
    bits: Bits | None = None  # how many of a 16-bit picture's bits its camera fills


class ImagePreprocessor(TensorPreprocessor):
    def __init__(self, settings: ImageSettings, inputs: Sequence[ModelInput]) -> None:
        super().__init__(inputs)
        self._settings = settings
        self.statistics = _statistics(settings, inputs[0])

    def __call__(self, values: Any) -> Prepared:
        """Images are decoded a batch at a time, since thousands would not fit in memory."""
        images, item = image_rows(values, channels=self._settings.channels), self.inputs[0]

        def decode(position: int) -> Array:
            try:
                return prepare_image(images[position], self._settings)
            except EdgeuqError as error:
                raise BadRowError(position, str(error)) from error

        def feed(rows: Positions) -> dict[str, Array]:
            chosen = range(len(images))[rows] if isinstance(rows, slice) else rows.tolist()
            pixels = np.array([decode(position) for position in chosen])
            # A model of grey images may take them without a channel axis, or flat.
            return {item.name: pixels.reshape(len(pixels), *map(int, item.shape[1:]))}

        return Prepared(len(images), feed)


def _statistics(settings: ImageSettings, item: ModelInput) -> InputStatistics:
    """Each colour's brightness, contrast and sharpness."""
    (height, width), channels = settings.size, settings.channels
    if width < SHORTEST_SIGNAL:
        return InputStatistics((OwnValues(input=item.name, width=channels * height * width),))
    level = 1.0 if settings.dtype == "uint8" else settings.scale / max(map(abs, settings.std))
    colours = Signals(
        input=item.name,
        shape=(height, width, channels) if settings.channels_last else (channels, height, width),
        axes=(2, 0, 1) if settings.channels_last else (0, 1, 2),
        floor=max((level / 10) ** 2, 1e-24),
    )
    return InputStatistics((colours,))


def prepare_image(
    image: "Path | str | FileContent | Image | Array", settings: ImageSettings
) -> Array:
    """`[channels, height, width]`, or with `channels_last`, `[height, width, channels]`.

    An array holds raw pixels: uint8 or uint16, `[height, width]` or `[height, width, channels]`.
    """
    with needs_extra("images", "Reading images"):
        import PIL.Image

    name = str(image) if isinstance(image, Path | str | FileContent) else "the image"
    try:
        if isinstance(image, Path | str | FileContent):
            with open_picture(image) as opened:
                if _is_several(opened):
                    raise RowError(f"{name} holds several frames or pages. Save each on its own.")
                fitted = _fitted(opened, settings, name)
        else:
            picture = _from_array(image, settings.bits) if isinstance(image, np.ndarray) else image
            fitted = _fitted(picture, settings, name)
    except DepthError as error:
        raise RowError(f"{name} {error}") from error
    except EdgeuqError:
        raise
    except PIL.Image.DecompressionBombError as error:
        raise _too_large(name) from error
    except PIL.UnidentifiedImageError as error:
        raise RowError(f"{name} is not an image. Give one of: {', '.join(_FORMATS)}.") from error
    except MemoryError as error:  # as when a damaged header claims gigabytes
        raise RowError(f"There is no memory to read {name}. Check it, or shrink it.") from error
    except Exception as error:  # each of Pillow's decoders fails in ways of its own
        raise RowError(f"Cannot read {name}: {first_line(error)}. Replace it.") from error
    pixels = np.atleast_3d(np.asarray(fitted))[..., :: -1 if settings.colours == "bgr" else 1]
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    if settings.dtype != "uint8":
        tables = _scaled_levels(settings.scale, settings.mean, settings.std, len(planes))
        planes = np.array([table.take(plane) for table, plane in zip(tables, planes, strict=True)])
    return np.ascontiguousarray(planes.transpose(1, 2, 0)) if settings.channels_last else planes


def open_picture(file: Path | str | FileContent) -> "Image":
    """Only its header is read so far."""
    import PIL.Image

    source = io.BytesIO(file.content) if isinstance(file, FileContent) else file
    return PIL.Image.open(source, formats=_FORMATS)


@functools.lru_cache(8)
def _scaled_levels(
    scale: float, mean: tuple[float, ...], std: tuple[float, ...], channels: int
) -> Array:
    """[channels, 256], in Transformers' order and precision, so as to equal its to the last bit."""
    levels = (np.arange(256) * float(scale)).astype(np.float32)
    centre, spread = (np.array(each, np.float32)[:, None] for each in (mean, std))
    return np.broadcast_to((levels - centre) / spread, (channels, 256))


def crop_offset(margin: int, rounding: Rounding) -> int:
    """Where a centre crop starts. A negative margin is filled with black."""
    if rounding == "down":  # as Transformers
        return margin // 2
    return round(margin / 2) if margin >= 0 else -(-margin // 2)  # as torchvision: a half to even


def _from_array(pixels: Array, bits: Bits | None) -> "Image":
    import PIL.Image

    pixels = np.atleast_3d(pixels if pixels.dtype == np.uint8 else eight_bits(pixels, bits))
    return PIL.Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _fitted(image: "Image", settings: ImageSettings, name: str) -> "Image":
    """Upright, in the model's channels and at its size."""
    import PIL.Image
    import PIL.ImageOps

    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise _too_large(name)
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    stored = stored_depth(image)
    if settings.upright and image.getexif().get(_ORIENTATION, 1) != 1:  # else it would be copied
        image = PIL.ImageOps.exif_transpose(image)
    image = _opaque(with_eight_bits(image, stored, settings.bits), settings.transparency)
    mode = "L" if settings.channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    height, width = resized_shape(image.size, settings)
    if height * width > MAX_IMAGE_PIXELS:
        raise RowError(f"{name} is too long and thin to resize. Crop it first.")
    image = image.resize((width, height), PIL.Image.Resampling[settings.resample.upper()])
    top = crop_offset(height - settings.size[0], settings.crop_rounding)
    left = crop_offset(width - settings.size[1], settings.crop_rounding)
    return image.crop((left, top, left + settings.size[1], top + settings.size[0]))


def _is_several(image: "Image") -> bool:
    """A phone's JPEG also holds previews and depth maps, and a TIFF may hold a thumbnail."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    size = image.size
    image.seek(1)
    is_alike = image.size == size
    image.seek(0)
    return is_alike


def _opaque(image: "Image", transparency: Transparency) -> "Image":
    """On its background where it was transparent."""
    import PIL.Image

    if transparency not in BACKGROUNDS or not image.has_transparency_data:
        return image
    background = PIL.Image.new("RGBA", image.size, transparency)
    return PIL.Image.alpha_composite(background, image.convert("RGBA"))


def resized_shape(size: tuple[int, int], settings: ImageSettings) -> tuple[int, int]:
    """The height and width, from a picture's width and height."""
    if settings.resize_shortest is None:
        return settings.resize_to or settings.size
    short = settings.resize_shortest
    long = int(short * max(size) / min(size))
    return (long, short) if size[0] <= size[1] else (short, long)


def _too_large(name: str) -> EdgeuqError:
    return RowError(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels. Scale it down first.")
