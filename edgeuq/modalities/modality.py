"""What every modality provides. docs/dev/architecture.md says how to add one."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import numpy as np

from edgeuq.arrays import Array
from edgeuq.modalities.statistics import InputStatistics
from edgeuq.tables import Inputs, ReadOptions
from edgeuq.tables.reader import RowReader

# Far above any real model's. They keep a damaged number from filling the memory.
MOST_VALUES = 2**26  # in one row of an input, or in one draw of noise
MOST_PADDING = 2**16  # in tokens


Role = Literal[
    "ids", "attention_mask", "segment_ids", "position_ids", "lengths", "values", "sample_mask"
]
Positions = Array | slice
Width = TypeVar("Width", int, Array)
Locate = Callable[[str], tuple[Path, bytes]]  # a file of the bundle, by its name


class Preprocess:
    """A modality's part of the manifest. Each has a frozen dataclass of its own."""

    kind: str


@dataclass(frozen=True, kw_only=True)
class ModelInput:
    name: str
    role: Role
    dtype: Literal["float32", "float64", "int64", "int32", "uint8", "bool"]
    shape: tuple[int | Literal["batch", "tokens", "samples"], ...]

    @property
    def growing_axis(self) -> int | None:
        """The one whose size depends on the rows. `Lengths.tokens_in` counts its tokens."""
        return next(
            (at for at, size in enumerate(self.shape) if at and isinstance(size, str)), None
        )


@dataclass(slots=True)
class Prepared:
    count: int
    feed: Callable[[Positions], dict[str, Array]]  # the model's inputs for those rows
    lengths: Array | None = None  # tokens a row; None where all rows have one shape
    truncated_rows: Sequence[int] = ()  # the positions of rows cut to the model's limit
    widths: Array | None = None  # of the growing axis, where a token spans several of its values

    @property
    def truncated(self) -> int:
        return len(self.truncated_rows)


@dataclass(frozen=True)
class Lengths:
    """How many tokens a row may have. Rows that all have one shape have none."""

    fewest: int = 0
    most: int = 0
    pads: bool = False  # whether rows of different lengths may share a batch
    limit: str = ""  # what longer rows are cut to, in words
    # A token of sound is a frame. The first needs so many samples, and each other `step` more.
    first: int = 1
    step: int = 1

    def clip(self, tokens: int) -> int:
        return max(self.fewest, min(tokens, self.most))

    def tokens_in(self, width: Width) -> Width:
        tokens: Width = (width + (self.step - self.first)) // self.step
        return tokens


class Preprocessor(Protocol):
    @property
    def statistics(self) -> InputStatistics:
        """What novelty sees of the raw input."""

    def __call__(self, values: Any) -> Prepared:
        """From whatever `Predictor.score` takes."""

    def made_up(
        self, rows: int, tokens: int, rng: "np.random.Generator", positive: bool = False
    ) -> Prepared:
        """Inputs to check a graph on. With `positive`, numbers lie near 1, for a log or a root."""

    def files(self) -> dict[str, bytes]:
        """What a reader of a pack needs, under the same keys as `Modality.files`."""


class Modality(Protocol):
    """What a row is for one model. It is made from the manifest's `preprocess` and `inputs`."""

    suffixes: ClassVar[Mapping[str, str]]  # of its own files, with what they are read as
    own_options: ClassVar[Collection[str]]  # which of `sample_rate` and `frames` it reads
    rows_at_once: ClassVar[int]  # the most that a stream scores together
    rows_per_parcel: ClassVar[int]  # the most that travel to a worker together

    def __init__(self, settings: Any, inputs: Sequence[ModelInput]) -> None: ...

    @property
    def settings(self) -> Preprocess: ...

    @property
    def reader(self) -> RowReader: ...

    @property
    def lengths(self) -> Lengths: ...

    @property
    def files(self) -> dict[str, str]:
        """The bundle's files that it reads, by the setting that names each."""

    def faults(self) -> Iterator[str]:
        """What is impossible in its part of the manifest."""

    def describe(self) -> str: ...

    def rows(self, values: Any, options: ReadOptions) -> Inputs:
        """Whatever `Predictor.score` takes, in the form that a file's rows have."""

    def made_up_rows(self, rng: "np.random.Generator") -> Inputs:
        """Rows that serve for timing, and nothing else."""

    def preprocessor(self, locate: Locate) -> Preprocessor: ...
