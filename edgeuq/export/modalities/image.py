"""Working out how to feed a model of images: their size, their scaling and their layout."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from edgeuq.errors import EdgeuqError, needs_extra
from edgeuq.export.assumptions import Assumption
from edgeuq.export.examples import example_arrays
from edgeuq.export.modalities.plan import (
    InputEvidence,
    InputExport,
    InputPlan,
    tensor_input,
    why_it_fails,
)
from edgeuq.export.preprocess_file import ScalingKeys, preprocess_fault, require_positive
from edgeuq.export.tracing.source_model import SourceModel
from edgeuq.modalities.image.depth import Bits
from edgeuq.modalities.image.pixels import FILTERS, ImageSettings, Transparency
from edgeuq.modalities.image.values import image_rows
from edgeuq.spelling import option

if TYPE_CHECKING:
    from edgeuq.export.modalities.image_processors import OwnPreprocessing


@dataclass(frozen=True, kw_only=True)
class ImageKeys(ScalingKeys):
    size: int | tuple[int, int] | None = None
    resize: int | tuple[int, int] | None = None
    resample: str | None = None
    channels: int | None = None
    scale: float | None = None
    colours: Literal["rgb", "bgr"] | None = None
    transparency: Transparency | None = None
    upright: bool | None = None
    bits: Bits | None = None

    def __post_init__(self) -> None:
        require_positive(self.size, self.resize, self.channels, self.scale)


def _claims(given: InputEvidence) -> bool:
    has_own = _has_processor(given) or given.source.transform is not None
    return "size" in given.declared.values or (has_own and example_arrays(given.example) is None)


def _has_processor(given: InputEvidence) -> bool:
    return "pixel_values" in given.argument_names and given.source.assets is not None


def _plan(given: InputEvidence) -> tuple[InputPlan, Any]:
    declared = given.declared.read(ImageKeys, "image")
    own = _own_preprocessing(given, declared)
    settings = _with_keys(own.settings if own else _plain_settings(given.model), declared)
    plan = _in_its_layout(given.model, settings)
    plan = replace(plan, assumed=tuple(_assumed(given, declared, settings, own is not None)))
    rows = given.example_rows(plan)
    if own is None:
        return plan, rows
    from edgeuq.export.modalities.image_processors import RawPictureCheck

    assert isinstance(plan.settings, ImageSettings)
    transform = own.transform if settings == own.settings else own.transform_for(settings)
    meant = replace(settings, channels_last=plan.settings.channels_last)
    check = RawPictureCheck(own.origin, transform, meant, [] if rows is None else image_rows(rows))
    return replace(plan, check_raw=check), rows


def _own_preprocessing(given: InputEvidence, declared: ImageKeys) -> "OwnPreprocessing | None":
    """With a size, the user's keys stand alone wherever the source's own are in doubt."""
    transform, stands_alone = given.source.transform, declared.size is not None
    if not (transform or _has_processor(given)) or (stands_alone and transform and transform.guess):
        return None
    try:
        with needs_extra("images", "Exporting an image model"):
            from edgeuq.export.modalities.image_processors import load_processor, read_transform

        if transform:
            return read_transform(transform.steps)
        return load_processor(str(given.source.assets))
    except EdgeuqError:
        if stands_alone:
            return None
        raise


def _plain_settings(model: SourceModel) -> ImageSettings:
    argument = model.arguments()[0]
    shape = argument.row_shape or ()
    ends = (shape[0], shape[-1]) if len(shape) == 3 else (1,) if len(shape) == 2 else ()
    stated = next((size for size in ends if size in (1, 3)), None)
    settings = ImageSettings(
        size=(0, 0),
        channels=stated or getattr(model.first_layer(), "in_channels", 3),
        crop_rounding="nearest",
    )
    return replace(settings, scale=1.0, dtype="uint8") if argument.dtype == "uint8" else settings


def _with_keys(settings: ImageSettings, declared: ImageKeys) -> ImageSettings:
    channels = declared.channels or settings.channels
    resample = (declared.resample or settings.resample).lower()
    if channels not in (1, 3) or resample not in FILTERS:
        raise preprocess_fault(
            "needs 1 or 3 channels and a known resample", f"Use {', '.join(FILTERS)}"
        )
    mean, std = declared.scaling(channels, "channels")
    if settings.dtype == "uint8" and (mean or declared.scale not in (None, 1)):
        raise preprocess_fault(
            "scales pixels, but the model takes them as uint8",
            'Leave out "scale", "mean" and "std"',
        )
    settings = replace(
        settings,
        resample=resample,
        channels=channels,
        scale=declared.scale or settings.scale,
        mean=settings.mean if declared.mean is None else mean,
        std=settings.std if declared.std is None else std,
        colours=declared.colours or settings.colours,
        transparency=declared.transparency or settings.transparency,
        upright=settings.upright if declared.upright is None else declared.upright,
        bits=declared.bits,
    )
    if not {len(settings.mean), len(settings.std)} <= {1, channels}:
        raise preprocess_fault("changes the channels", 'Give their "mean" and "std" too')
    if declared.size is None and declared.resize is None:
        return settings
    size = declared.size or settings.size
    return replace(
        settings,
        size=(size, size) if isinstance(size, int) else size,
        resize_shortest=declared.resize if isinstance(declared.resize, int) else None,
        resize_to=declared.resize if isinstance(declared.resize, tuple) else None,
    )


def _assumed(
    given: InputEvidence, declared: ImageKeys, settings: ImageSettings, has_own: bool
) -> Iterator[Assumption]:
    transform = given.source.transform
    if has_own and transform and transform.guess:
        yield transform.guess
    if declared.size is not None and declared.resize is None:
        yield Assumption("pictures are stretched to that size, not cropped", keys='"resize"')
    if not has_own:
        if declared.resample is None:
            yield Assumption(
                "pictures are resized with Pillow's bilinear filter", keys='"resample"'
            )
        if declared.mean is None and declared.std is None and settings.dtype != "uint8":
            what = f"pixels go in as 0 to {255 * settings.scale:g}, with no mean or std"
            yield Assumption(what, keys='"scale", "mean" and "std"')
        if declared.transparency is None:
            yield Assumption("white lies under a transparent pixel", keys='"transparency"')
    # Transformers' pipeline turns them. The other libraries leave that to the user's own loader.
    if declared.upright is None and (transform or not has_own):
        yield Assumption("photos are turned upright, as their EXIF tag says", keys='"upright"')


def _in_its_layout(model: SourceModel, settings: ImageSettings) -> InputPlan:
    """A model of small images may take them flat, or without a channel axis."""
    (height, width), channels = settings.size, settings.channels
    layouts = [(channels, height, width), (channels * height * width,)]
    layouts += [(height, width), (height, width, 1)] if channels == 1 else []
    argument = model.arguments()[0]
    plans = [InputPlan((tensor_input(argument, shape, "float32"),), settings) for shape in layouts]
    if channels > 1:
        last = tensor_input(argument, (height, width, channels), "float32")
        plans.append(InputPlan((last,), replace(settings, channels_last=True)))
    if plans[0].inputs[0].dtype != settings.dtype:
        raise EdgeuqError(
            f"The model takes {argument.dtype}, and these pictures would be {settings.dtype}. "
            "Export it with an input of float32."
        )
    failures = []
    for plan in plans:
        if (failure := why_it_fails(model, plan)) is None:
            return plan
        failures.append(failure)
    stated = f" It takes {list(argument.row_shape)}." if argument.row_shape else ""
    raise EdgeuqError(
        f"The model does not run on images of shape {list(layouts[0])}: {failures[0]}.{stated} "
        f'Check "size" and "channels" in {option("--preprocess")}.'
    )


EXPORT = InputExport(ImageKeys, _claims, _plan)
