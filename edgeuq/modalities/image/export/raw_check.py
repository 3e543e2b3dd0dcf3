"""Running raw pictures through both the source's own preprocessing and the bundle's."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.export.checking.parity import preprocessing_differs
from edgeuq.export.sources.libraries import explained, quiet
from edgeuq.modalities.image.pixels import BACKGROUNDS, ImageSettings
from edgeuq.modalities.modality import Preprocessor
from edgeuq.spelling import option

Transform = Callable[[Image.Image], Array]  # from RGB or grey to [channels, height, width]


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
