"""The rows that a bench scores: given, or made up where none are."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.results import Data
from edgeuq.bundle import ImageSettings, Manifest, TextSettings
from edgeuq.errors import BadRowError, EdgeuqError
from edgeuq.runtime.given_rows import GivenRows, file_of, name_of, read_given, read_truth
from edgeuq.runtime.preprocess import row_spec
from edgeuq.runtime.row_hashes import row_hashes
from edgeuq.tables import ReadOptions

_GENERATED_ROWS = 1024
_GENERATED_VALUES = 2**22
_SENTENCE = "the old man said that it was a good day to walk to the house by the water"


@dataclass(frozen=True)
class Dataset:
    name: str
    inputs: Any  # an array of numbers, or a list of anything else
    numbers: Array  # each row's number in its file
    truth: Array | None = None  # class indices, or regression targets

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, positions: Array) -> "Dataset":
        is_array = isinstance(self.inputs, np.ndarray)
        inputs = self.inputs[positions] if is_array else [self.inputs[at] for at in positions]
        truth = None if self.truth is None else self.truth[positions]
        return Dataset(self.name, inputs, self.numbers[positions], truth)

    def pieces(self, size: int) -> Iterator["Dataset"]:
        for start in range(0, len(self), size):
            yield self.take(np.arange(start, min(start + size, len(self))))

    @contextmanager
    def naming_bad_rows(self) -> Iterator[None]:
        try:
            yield
        except BadRowError as error:
            row = self.numbers[error.position]
            raise EdgeuqError(f"Row {row} of {self.name}: {error.reason}") from error

    def describe(self) -> Data:
        digest = hashlib.sha256(b"" if self.truth is None else self.truth.tobytes())
        digest.update(row_hashes(self.inputs).tobytes())
        labelled = self.truth is not None
        return Data(name=self.name, id=digest.hexdigest()[:16], rows=len(self), labelled=labelled)


def read_dataset(
    given: GivenRows, manifest: Manifest, options: ReadOptions | None, *, labelled: bool = True
) -> Dataset:
    chunk = read_given(given, manifest, options, labelled=labelled, takes_encoded=False)
    truth = read_truth(chunk, manifest.labels) if labelled else None
    name = path.absolute().name if (path := file_of(given)) else name_of(given)
    return Dataset(name, chunk.inputs, chunk.rows, truth)


def generate_dataset(manifest: Manifest) -> Dataset:
    """Inputs of the right shape, which serve for timing and nothing else."""
    random = np.random.default_rng(0)
    settings = manifest.preprocess
    inputs: Any
    if isinstance(settings, TextSettings):
        words = _SENTENCE.split()
        lengths = random.integers(8, 33, _GENERATED_ROWS).clip(max=max(settings.max_tokens // 2, 1))
        inputs = [" ".join(random.choice(words, length)) for length in lengths]
    elif isinstance(settings, ImageSettings):
        shape = _with_rows((*settings.size, settings.channels))
        inputs = list(random.integers(0, 256, shape, np.uint8))
    else:
        shape = _with_rows(tuple(size or 1 for size in row_spec(settings, manifest.inputs).shape))
        # Inputs that are whole numbers may index a table, where only 0 is sure to be in range.
        is_real = all(item.dtype.startswith("float") for item in manifest.inputs)
        inputs = (random.normal(size=shape) * is_real).reshape(shape[0], -1)
        if settings.mean:
            inputs = inputs * settings.std + settings.mean
    return Dataset("the generated inputs", inputs, np.arange(1, len(inputs) + 1))


def _with_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (int(np.clip(_GENERATED_VALUES // np.prod(shape), 1, _GENERATED_ROWS)), *shape)
