"""Working out how to feed a model of images: their size, their scaling and their layout."""

from dataclasses import dataclass
from typing import Any

from edgeuq.errors import EdgeuqError
from edgeuq.export.planning.examples import example_arrays
from edgeuq.export.planning.inputs import (
    InputEvidence,
    InputExport,
    InputPlan,
    tensor_input,
    why_it_fails,
)
from edgeuq.export.planning.preprocess_file import ScalingKeys, preprocess_fault, require_positive
from edgeuq.export.tracing.source_model import SourceModel
from edgeuq.modalities.image.export.processors import load_image_settings
from edgeuq.modalities.image.pixels import FILTERS, ImageSettings
from edgeuq.spelling import option


@dataclass(frozen=True, kw_only=True)
class ImageKeys(ScalingKeys):
    size: int | tuple[int, int] | None = None
    resize: int | tuple[int, int] | None = None
    resample: str | None = None
    channels: int | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        require_positive(self.size, self.resize, self.channels, self.scale)


def _claims(given: InputEvidence) -> bool:
    has_processor = "pixel_values" in given.argument_names and given.source.assets is not None
    return "size" in given.declared.values or (
        has_processor and example_arrays(given.example) is None
    )


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    declared = given.declared.read(ImageKeys, "image")
    if declared.size is None:
        assert given.source.assets is not None
        settings = load_image_settings(given.source.assets)
    else:
        settings = _declared_settings(
            declared, getattr(given.model.first_layer(), "in_channels", 3)
        )
    plan = _in_its_layout(given.model, settings)
    return plan, given.example_rows(plan)


def _declared_settings(declared: ImageKeys, default_channels: int) -> ImageSettings:
    assert declared.size is not None
    channels = declared.channels or default_channels
    resample = (declared.resample or "bilinear").lower()
    if channels not in (1, 3) or resample not in FILTERS:
        raise preprocess_fault(
            "needs 1 or 3 channels and a known resample", f"Use {', '.join(FILTERS)}"
        )
    mean, std = declared.scaling(channels, "channels")
    return ImageSettings(
        size=(declared.size, declared.size) if isinstance(declared.size, int) else declared.size,
        resize_shortest=declared.resize if isinstance(declared.resize, int) else None,
        resize_to=declared.resize if isinstance(declared.resize, tuple) else None,
        resample=resample,
        channels=channels,
        scale=declared.scale or 1 / 255,
        mean=mean or (0.0,),
        std=std or (1.0,),
    )


def _in_its_layout(model: SourceModel, settings: ImageSettings) -> InputPlan:
    """A model of small images may take them flat, or without a channel axis."""
    height, width = settings.size
    layouts = [(settings.channels, height, width), (settings.channels * height * width,)]
    layouts += [(height, width)] if settings.channels == 1 else []
    argument = model.arguments()[0]
    plans = [InputPlan((tensor_input(argument, shape, "float32"),), settings) for shape in layouts]
    failures = []
    for plan in plans:
        if (failure := why_it_fails(model, plan)) is None:
            return plan
        failures.append(failure)
    raise EdgeuqError(
        f"The model does not run on images of shape {list(layouts[0])}: {failures[0]}. Check "
        f'"size" and "channels" in {option("--preprocess")}.'
    )


EXPORT = InputExport(ImageKeys, _claims, _plan)
