"""A source's own preprocessing of pictures, as settings that run without its library."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.modalities.image.export.raw_check import RawPictureCheck, Transform, picture_remedy
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image

_REPRODUCED_STEPS = {
    *("do_center_crop", "do_convert_rgb", "do_flip_channel_order"),
    *("do_normalize", "do_rescale", "do_resize"),
}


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
