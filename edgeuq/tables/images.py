"""Image files, listed as a table of names. Decoding them is the runtime's job."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from edgeuq.errors import EdgeuqWarning
from edgeuq.tables.table import Block, Table, show_all

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_BLOCK_IMAGES = 256


def list_images(source: Path) -> Table:
    """One image, or a folder's images in name order with their subfolders as labels."""
    files = _image_files(source) if source.is_dir() else [source.name]
    columns = {"file": files}
    if any("/" in file for file in files):
        columns["label"] = [file.partition("/")[0] if "/" in file else "" for file in files]

    def blocks() -> Iterator[Block]:
        for start in range(0, len(files), _BLOCK_IMAGES):
            end = min(start + _BLOCK_IMAGES, len(files))
            yield Block([cells[start:end] for cells in columns.values()], {}, end / len(files))

    return Table(list(columns), len(columns), blocks())


def _image_files(folder: Path) -> list[str]:
    images: list[str] = []
    others: list[str] = []
    for path in _walk(folder, frozenset()):
        found = images if path.suffix.lower() in IMAGE_SUFFIXES else others
        found.append(path.relative_to(folder).as_posix())
    if others:
        warnings.warn(
            f"Left out of {folder}, for want of an image's suffix: {show_all(others, 3)}.",
            EdgeuqWarning,
            stacklevel=2,
        )
    return images


def _walk(folder: Path, above: frozenset[str]) -> Iterator[Path]:
    """Files that are not hidden. Links are followed, except back to a folder above."""
    if (real := os.path.realpath(folder)) in above:
        return
    for path in sorted(folder.iterdir()):
        if not path.name.startswith("."):
            yield from _walk(path, above | {real}) if path.is_dir() else [path]
