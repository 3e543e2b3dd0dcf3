"""A Transformers image processor, as settings that run without Transformers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from edgeuq.errors import EdgeuqError, needs_extra
from edgeuq.export.sources.libraries import explained, quiet_transformers
from edgeuq.modalities.image.pixels import ImageSettings, prepare_image
from edgeuq.spelling import option

_REPRODUCED_STEPS = {"do_center_crop", "do_convert_rgb", "do_normalize", "do_rescale", "do_resize"}


def load_image_settings(assets: str) -> ImageSettings:
    """Settings that reproduce the image processor of a hub id or folder, as checked on a sample."""
    with needs_extra("images", "Exporting an image model"):
        from PIL import Image

    failure = f"Cannot load an image processor from {assets}"
    with quiet_transformers(), explained(failure, _image_remedy()):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(
            assets, backend="pil", trust_remote_code=False
        )
        steps = {key for key, value in vars(processor).items() if key.startswith("do_") and value}
        unknown = sorted(steps - _REPRODUCED_STEPS)
        for settings in () if unknown else _readings(processor):
            noise = np.random.default_rng(0).integers(256, size=(301, 457, 3), dtype=np.uint8)
            sample = Image.fromarray(noise).convert("L" if settings.channels == 1 else "RGB")
            expected = processor(sample, return_tensors="np")["pixel_values"][0]
            found = prepare_image(sample, settings)
            if found.shape == expected.shape and np.allclose(found, expected, atol=1e-5):
                return settings
    step = ", ".join(unknown) or f"the way that {type(processor).__name__} resizes and scales"
    raise EdgeuqError(f"The images of {assets} need {step}, not reproduced here. {_image_remedy()}")


def _readings(processor: Any) -> Iterator[ImageSettings]:
    """What the processor's fields may mean. The same ones are read differently by each class."""
    from PIL import Image

    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    plain = ImageSettings(
        size=(0, 0),
        resample=Image.Resampling(processor.resample).name.lower(),
        channels=1 if np.shape(mean) == (1,) else 3,
        scale=processor.rescale_factor if processor.do_rescale else 1.0,
        mean=tuple(map(float, np.atleast_1d(mean))),
        std=tuple(map(float, np.atleast_1d(std))),
    )
    size, edge = _height_and_width(processor.size), processor.size.shortest_edge
    crop = _height_and_width(processor.crop_size) if processor.do_center_crop else None
    if size:
        yield replace(plain, size=crop, resize_to=size) if crop else replace(plain, size=size)
    if edge:
        cropped = replace(plain, size=crop or (edge, edge))
        yield replace(cropped, resize_shortest=edge)
        yield replace(cropped, resize_shortest=int(edge / getattr(processor, "crop_pct", 1)))
        yield cropped


def _height_and_width(size: Any) -> tuple[int, int] | None:
    return (size.height, size.width) if size is not None and size.height and size.width else None


def _image_remedy() -> str:
    return f"Give the image size and normalisation with {option('--preprocess', 'FILE.json')}."
