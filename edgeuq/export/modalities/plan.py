"""What a model takes, how rows become that, and made-up inputs to trace and check it with."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.assumptions import Assumption
from edgeuq.export.examples import example_arrays, example_rows
from edgeuq.export.preprocess_file import Declared
from edgeuq.export.sources.source import Source
from edgeuq.export.tracing.source_model import Argument, SourceModel
from edgeuq.graph.shapes import Probe
from edgeuq.modalities import MODALITIES, Modality, Preprocess
from edgeuq.modalities.modality import ModelInput, Preprocessor
from edgeuq.tables import Inputs, ReadOptions

_DTYPES = ("float32", "float64", "int64", "int32", "uint8", "bool")


@dataclass(frozen=True)
class InputPlan:
    """For rows of one shape. A modality whose rows vary in length overrides `generate`."""

    inputs: tuple[ModelInput, ...]
    settings: Preprocess
    example: dict[str, Array] | None = None  # where made-up numbers might not be valid input
    files: Mapping[str, bytes] = field(default_factory=dict)  # that go into the bundle
    notes: tuple[str, ...] = ()  # what the user should hear of
    assumed: tuple[Assumption, ...] = ()
    unbounded: bool = False  # whether a row's numbers may be of any size, even past fp16's
    # Compares the bundle's preprocessor with the source's own, and gives the number of inputs.
    check_raw: Callable[[Preprocessor], int] | None = None

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.settings.kind](self.settings, self.inputs)

    def within_limits(self, tokens: int) -> int:
        return self.modality.lengths.clip(tokens)

    def generate(self, rows: int, tokens: int, seed: int, *, ragged: bool = False) -> Probe:
        """With `ragged`, every row but the first is shorter, and padded."""
        rng = np.random.default_rng(seed)
        return Probe(rows, 0, {item.name: self._values(item, rows, rng) for item in self.inputs})

    def with_graph(self, model: ir.Model, scratch: Path) -> "InputPlan":
        """With what only the traced graph can tell."""
        return self

    def with_extremes(self, rows: Inputs, prepare: Preprocessor) -> Inputs:
        """Real rows, and any made from them that would drive the model's values further."""
        return rows

    def probes(self) -> list[Probe]:
        """The three that `probe_shapes` wants. The first is of a typical short length."""
        short = self.within_limits(23)
        if short == self.modality.lengths.most:
            short = self.within_limits(short // 2)
        return [
            self.generate(2, short, 1),
            self.generate(3, short, 2),
            self.generate(2, short + 48, 3),
        ]

    def _values(self, item: ModelInput, rows: int, rng: np.random.Generator) -> Array:
        shape = (rows, *map(int, item.shape[1:]))
        if self.example is None:
            floats = np.dtype(item.dtype).kind == "f"
            return (rng.standard_normal(shape) if floats else np.zeros(shape)).astype(item.dtype)
        known = self.example[item.name]
        if len(known) > 1 or known.dtype.kind != "f":
            return known[np.resize(rng.permutation(len(known)), rows)]
        # Copies of one row would hide a graph that mixes rows up. Zeros and whole numbers may be
        # categories, so only the other values vary.
        jitter = 1 + 0.1 * rng.standard_normal(shape) * (known % 1 != 0)
        varied: Array = (known * jitter).astype(item.dtype)
        return varied


@dataclass(frozen=True)
class InputEvidence:
    """All that tells what a model takes."""

    model: SourceModel
    source: Source
    declared: Declared
    tokenizer: str | None
    example: Any
    reading: ReadOptions

    @property
    def argument_names(self) -> list[str]:
        return [argument.name for argument in self.model.arguments()]

    def example_rows(self, plan: InputPlan) -> Any:
        """None for tensors, which are past the preprocessing and so are not rows."""
        if self.example is None or example_arrays(self.example) is not None:
            return None
        return example_rows(self.example, plan.modality.reader, self.reading)


@dataclass(frozen=True)
class InputExport:
    """What an export needs of a modality."""

    keys: type  # a dataclass of its keys in --preprocess
    claims: Callable[[InputEvidence], bool]
    # The plan, and the example as rows that the bundle can score, if there are any.
    plan: Callable[[InputEvidence], tuple[InputPlan, Any]]


def why_it_fails(model: SourceModel, plan: InputPlan, rows: int = 2) -> str | None:
    try:
        model.run(plan.generate(rows, 0, 0).feed)
    except Exception as error:
        if isinstance(error, EdgeuqError) and error.__cause__ is None:
            raise
        return first_line(error.__cause__ or error)
    return None


def tensor_input(argument: Argument, row_shape: Sequence[int], dtype: str) -> ModelInput:
    dtype = argument.dtype or (dtype if dtype in _DTYPES else "int64")
    if dtype not in _DTYPES:
        raise EdgeuqError(
            f"The input {argument.name!r} is {dtype}. Give a model that takes float32."
        )
    shape = ("batch", *map(int, row_shape))
    return ModelInput(
        name=argument.name, role="values", dtype=cast(Any, dtype), shape=cast(Any, shape)
    )
