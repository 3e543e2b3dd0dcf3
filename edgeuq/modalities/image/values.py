"""Python values as images: paths, Pillow images, or arrays of pixels."""

import os
from pathlib import Path
from typing import Any

import numpy as np


def image_rows(images: Any) -> list[Any]:
    alone = isinstance(images, str | os.PathLike) or not hasattr(images, "__iter__")
    if isinstance(images, np.ndarray) and images.ndim in (2, 3):
        alone = images.ndim == 2 or images.shape[2] <= 4
    rows = [images] if alone else images
    return [Path(row) if isinstance(row, str | os.PathLike) else row for row in rows]
