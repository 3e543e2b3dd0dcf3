"""A source's own preprocessing of pictures: as settings, and checked against those."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, RowError
from edgeuq.export.parity import preprocessing_differs
from edgeuq.export.sources.libraries import explained, quiet, quiet_transformers
from edgeuq.modalities.image.pixels import BACKGROUNDS, ImageSettings, prepare_image
from edgeuq.modalities.modality import Preprocessor
from edgeuq.spelling import option

Transform = Callable[[Image.Image], Array]  # from RGB or grey to [channels, height, width]

_REPRODUCED_STEPS = {
    *("do_center_crop", "do_convert_rgb", "do_flip_channel_order"),
    *("do_normalize", "do_rescale", "do_resize"),
}


@dataclass(frozen=True)
class RawPictureCheck:
    origin: str  # the name of the source's processor or library
    transform: Transform
    settings: ImageSettings  # what was meant: the bundle's own are read from its manifest
    examples: Sequence[Any] = ()

    def __call__(self, prepare: Preprocessor) -> int:
        def pixels(picture: Any) -> Array:
            (batch,) = prepare([picture]).feed(slice(None)).values()
            first: Array = batch[0]
            return first

        return self.compare(pixels)

    def compare(self, pixels: Callable[[Any], Array]) -> int:
        count = 0
        level = abs(self.settings.scale) / np.abs(self.settings.std).reshape(-1, 1, 1)
        examples = (("preparing of the example", each) for each in self.examples)
        for step, picture in (*_cases(self.settings), *examples):
            try:
                found = pixels(picture)
            except RowError:  # the bundle refuses it, and so gives no wrong answer
                continue
            with quiet(), explained(f"{self.origin} fails on {_name(picture)}", picture_remedy()):
                expected = np.asarray(self.transform(self._opened(picture)), np.float64)
            if self.settings.channels_last:
                found = found.transpose(2, 0, 1)
            if found.size != expected.size or found.shape[-2:] not in (
                expected.shape[-2:],
                (found.size,),
            ):
                raise self._refusal(
                    "size", f"{_name(picture)}: {list(found.shape)}, not {list(expected.shape)}"
                )
            levels = float((np.abs(found.reshape(expected.shape) - expected) / level).max())
            if not levels <= 1.001:
                raise self._refusal(step, f"{_name(picture)}, by up to {levels:.0f} grey levels")
            count += 1
        return count

    def _opened(self, picture: Any) -> Image.Image:
        """As Transformers' pipeline and the loaders of timm and torchvision do, but for flags."""
        if isinstance(picture, str | Path):
            with Image.open(picture) as file:
                return self._opened(file.copy())
        if isinstance(picture, np.ndarray):
            picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
        image: Image.Image = ImageOps.exif_transpose(picture) if self.settings.upright else picture
        if self.settings.transparency in BACKGROUNDS and image.has_transparency_data:
            under = Image.new("RGBA", image.size, self.settings.transparency)
            image = Image.alpha_composite(under, image.convert("RGBA"))
        return image.convert("L" if self.settings.channels == 1 else "RGB")

    def _refusal(self, step: str, case: str) -> Exception:
        return preprocessing_differs(step, self.origin, case, picture_remedy())


def picture_remedy() -> str:
    return f'Give the "size" and the rest yourself, with {option("--preprocess", "FILE.json")}.'


def _cases(settings: ImageSettings) -> Iterator[tuple[str, Image.Image]]:
    """Each picture with the step that it tests. The first to differ names the cause."""
    rng = np.random.default_rng(0)

    def noise(height: int, width: int, channels: int = 3) -> Image.Image:
        return Image.fromarray(rng.integers(256, size=(height, width, channels), dtype=np.uint8))

    edge = settings.resize_shortest or min(settings.size)
    for grey in (0, 255):
        yield "scaling of pixels", Image.new("RGB", (edge, edge), (grey,) * 3)
    yield "order of colours", Image.new("RGB", (edge, edge), (250, 120, 10))
    # These need no resizing before a crop, and leave each margin that rounds in its own way.
    step = "resizing" if settings.resize_shortest is None else "centre crop"
    for height, width in _both_ways((edge, edge + extra) for extra in range(4)):
        yield step, noise(height, width)
    odd = [(2 * edge + 1, 3 * edge + 2), (edge // 3 + 1, edge // 2 + 2), (edge + 3, 5 * edge + 1)]
    for height, width in _both_ways(odd):
        yield "resizing", noise(height, width)
    for mode in ("L", "P", "CMYK"):
        yield "conversion of colours", noise(edge, edge).convert(mode)
    yield "treatment of transparency", noise(edge, edge, 4)
    turned, exif = noise(edge, edge + 4), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    turned.info["exif"] = exif.tobytes()
    yield "turning upright", turned


def _both_ways(sizes: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    for height, width in sizes:
        yield from {(height, width): None, (width, height): None}


def _name(picture: Any) -> str:
    if isinstance(picture, Image.Image):
        return f"a picture {picture.height} high and {picture.width} wide"
    return str(picture) if isinstance(picture, str | Path) else "an array of pixels"


@dataclass(frozen=True)
class OwnPreprocessing:
    origin: str
    settings: ImageSettings
    transform: Transform
    # The same library's steps, for settings that the user has changed.
    transform_for: Callable[[ImageSettings], Transform]


def load_processor(assets: str) -> OwnPreprocessing:
    """The Transformers image processor of a hub id or folder, with its Pillow back end."""
    failure = f"Cannot load an image processor from {assets}"
    with quiet_transformers(), explained(failure, picture_remedy()):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(
            assets, backend="pil", trust_remote_code=False
        )
        if hasattr(processor, "val_transforms"):  # a timm model inside Transformers
            return read_transform(processor.val_transforms)
        steps = {key for key, value in vars(processor).items() if key.startswith("do_") and value}
        unknown = sorted(steps - _REPRODUCED_STEPS)
        readings = [] if unknown else list(_readings(processor))
    origin, transform = type(processor).__name__, partial(_process, processor)
    if not readings:
        raise _not_reproduced(origin, ", ".join(unknown) or "a size that varies")

    refusals = []
    for settings in readings:
        check = RawPictureCheck(origin, transform, settings)
        try:
            check.compare(partial(prepare_image, settings=settings))
            return OwnPreprocessing(origin, settings, transform, _transformers_steps)
        except EdgeuqError as refusal:
            refusals.append(refusal)
    raise refusals[0]


def read_transform(transform: Any) -> OwnPreprocessing:
    """A `Compose` as timm makes one, or the preset of torchvision's weights."""
    if hasattr(transform, "crop_size"):
        resize, crop, scaling = transform.resize_size, transform.crop_size, transform
        origin, resample = "torchvision", transform.interpolation
    else:
        steps = {type(each).__name__.removeprefix("Maybe"): each for each in transform.transforms}
        if list(steps) != ["Resize", "CenterCrop", "ToTensor", "Normalize"]:
            raise _not_reproduced("timm's transform", ", ".join(steps))
        resize, crop, scaling = steps["Resize"].size, steps["CenterCrop"].size, steps["Normalize"]
        origin, resample = "timm", steps["Resize"].interpolation
    resize, crop = np.ravel(resize).tolist(), np.ravel(crop).tolist()
    settings = ImageSettings(
        size=(crop[0], crop[-1]),
        resize_shortest=resize[0] if len(resize) == 1 else None,
        resize_to=(resize[0], resize[1]) if len(resize) == 2 else None,
        resample=resample.value,
        channels=1 if len(scaling.mean) == 1 else 3,
        mean=tuple(map(float, scaling.mean)),
        std=tuple(map(float, scaling.std)),
        crop_rounding="nearest",
        transparency="ignore",
    )
    return OwnPreprocessing(origin, settings, transform, _torchvision_steps)


def _process(processor: Any, image: Image.Image) -> Array:
    pixels: Array = processor(image, return_tensors="np")["pixel_values"][0]
    return pixels


def _readings(processor: Any) -> Iterator[ImageSettings]:
    """What the processor's fields may mean. The same ones are read differently by each class."""
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    plain = ImageSettings(
        size=(0, 0),
        resample=Image.Resampling(processor.resample).name.lower(),
        channels=1 if np.shape(mean) == (1,) else 3,
        scale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=tuple(map(float, np.atleast_1d(mean))),
        std=tuple(map(float, np.atleast_1d(std))),
        colours="bgr" if getattr(processor, "do_flip_channel_order", False) else "rgb",
        transparency="ignore",
    )
    size, edge = _height_and_width(processor.size), processor.size.shortest_edge
    crop = _height_and_width(processor.crop_size) if processor.do_center_crop else None
    if size:
        yield replace(plain, size=crop, resize_to=size) if crop else replace(plain, size=size)
    if edge:
        cropped = replace(plain, size=crop or (edge, edge))
        if share := getattr(processor, "crop_pct", None):
            yield replace(cropped, resize_shortest=int(edge / share))
        yield replace(cropped, resize_shortest=edge)
        yield cropped


def _height_and_width(size: Any) -> tuple[int, int] | None:
    return (size.height, size.width) if size is not None and size.height and size.width else None


def _transformers_steps(settings: ImageSettings) -> Transform:
    from transformers import BitImageProcessorPil

    height, width = settings.resize_to or settings.size
    edge = settings.resize_shortest
    processor = BitImageProcessorPil(
        size={"shortest_edge": edge} if edge else {"height": height, "width": width},
        crop_size={"height": settings.size[0], "width": settings.size[1]},
        resample=Image.Resampling[settings.resample.upper()],
        rescale_factor=settings.scale,
        image_mean=np.resize(settings.mean, settings.channels).tolist(),
        image_std=np.resize(settings.std, settings.channels).tolist(),
        do_convert_rgb=False,
    )
    return lambda image: _process(processor, _in_order(image, settings))


def _torchvision_steps(settings: ImageSettings) -> Transform:
    from torchvision.transforms import InterpolationMode, functional

    def steps(image: Image.Image) -> Array:
        size = settings.resize_shortest or settings.resize_to or settings.size
        image = functional.resize(image, size, InterpolationMode(settings.resample))
        image = functional.center_crop(_in_order(image, settings), settings.size)
        pixels = functional.pil_to_tensor(image) * float(settings.scale)
        return np.asarray(functional.normalize(pixels, settings.mean, settings.std))

    return steps


def _in_order(image: Image.Image, settings: ImageSettings) -> Image.Image:
    return Image.merge(image.mode, image.split()[::-1]) if settings.colours == "bgr" else image


def _not_reproduced(origin: str, steps: str) -> EdgeuqError:
    return EdgeuqError(f"{origin} needs {steps}, which is not reproduced here. {picture_remedy()}")
