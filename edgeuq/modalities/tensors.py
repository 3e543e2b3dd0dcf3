"""What the modalities share whose rows become tensors of one shape."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.modalities.modality import MOST_VALUES, ModelInput, Prepared

MADE_UP_ROWS = 1024
_MADE_UP_VALUES = 2**22


def row_width(inputs: Sequence[ModelInput]) -> int:
    """How many numbers one row holds, over all of the model's inputs."""
    return sum(math.prod(n for n in item.shape if isinstance(n, int)) for item in inputs)


def tensor_faults(inputs: Sequence[ModelInput], kind: str) -> Iterator[str]:
    for item in inputs:
        sizes = [size for size in item.shape[1:] if isinstance(size, int) and size > 0]
        if item.shape[:1] != ("batch",) or item.role != "values":
            yield f"the input {item.name!r} does not suit {kind} rows"
        elif len(sizes) != len(item.shape) - 1 or math.prod(sizes) > MOST_VALUES:
            yield f"the input {item.name!r} has no fixed shape of a possible size"


def made_up_shape(row: tuple[int, ...]) -> tuple[int, ...]:
    """Of as many such rows as a timing needs, and memory allows."""
    return (int(np.clip(_MADE_UP_VALUES // np.prod(row), 1, MADE_UP_ROWS)), *row)


class TensorPreprocessor:
    """All of a preprocessor but its call."""

    def __init__(self, inputs: Sequence[ModelInput]) -> None:
        self.inputs = inputs

    def made_up(
        self, rows: int, tokens: int, rng: "np.random.Generator", positive: bool = False
    ) -> Prepared:
        feed = {item.name: _values(item, rows, rng, positive) for item in self.inputs}
        return Prepared(rows, lambda chosen: {name: array[chosen] for name, array in feed.items()})

    def files(self) -> dict[str, bytes]:
        return {}


def _values(item: ModelInput, rows: int, rng: "np.random.Generator", positive: bool) -> Array:
    shape = (rows, *map(int, item.shape[1:]))
    if np.dtype(item.dtype).kind != "f":  # they may be categories, of which only 0 surely exists
        return np.zeros(shape, item.dtype)
    # Near rows and far ones, so that some are sure and some are not.
    spreads = np.geomspace(0.5, 3, rows).reshape(rows, *(1 for _ in shape[1:]))
    values = rng.uniform(0.5, 1, shape) if positive else spreads * rng.standard_normal(shape)
    return np.asarray(values, item.dtype)
