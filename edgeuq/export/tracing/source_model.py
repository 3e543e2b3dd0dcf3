"""What the exporter needs of a source, whether it is a PyTorch module or an ONNX file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir
import torch

from edgeuq.arrays import Array
from edgeuq.bundle import Site
from edgeuq.errors import EdgeuqError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.sources.source import StoredLabels
from edgeuq.graph.columns import Encoded
from edgeuq.modalities.modality import ModelInput
from edgeuq.spelling import option

Feed = Mapping[str, Array]


@dataclass(frozen=True)
class Argument:
    """An input that the model asks for, as far as the source itself tells."""

    name: str
    required: bool = True
    dtype: str | None = None
    row_shape: tuple[int | None, ...] | None = None


@dataclass(frozen=True)
class Captured:
    model: ir.Model  # with one output, and its dropout sites marked
    unreached: tuple[Site, ...] = ()  # dropout that the source has and the graph does not


class SourceModel(Protocol):
    assumed: list[Assumption]
    labels: StoredLabels | None  # where the graph itself names its classes
    output_kind: str | None  # where the source says it, as --output-kind takes it
    encoded: dict[int, Encoded]  # the columns that the graph itself looks up, by position
    trees_take_gaps: bool  # even where no branch of theirs shows it

    def arguments(self) -> Sequence[Argument]: ...

    def first_layer(self) -> torch.nn.Module | None:
        """The first with weights, where the source tells."""

    def run(self, feed: Feed) -> Array:
        """The model's output with dropout off."""

    def capture(self, inputs: Sequence[ModelInput], feed: Feed) -> Captured: ...


@dataclass(frozen=True)
class WantedOutput:
    """Which of a model's outputs hold its prediction. Unnamed ones go by their position."""

    names: tuple[str, ...] = ()
    columns: int = 0  # how many numbers it has, where each may come as an output of its own

    def choose(
        self, shapes: Mapping[str, Sequence[int]], assumed: list[Assumption]
    ) -> tuple[str, ...]:
        single = tuple(name for name, shape in shapes.items() if tuple(shape[1:]) in ((), (1,)))
        for name in self.names:
            if name not in shapes:
                raise EdgeuqError(
                    f"The model has no output {name!r}. Give {option('--model-output')} one of: "
                    f"{', '.join(shapes)}."
                )
            if len(self.names) > 1 and name not in single:
                raise EdgeuqError(
                    f"The output {name!r} has several numbers a row, so it cannot be joined with "
                    f"others. Give {option('--model-output')} one name."
                )
        if not self.names and 1 < self.columns == len(single):
            what = f"the outputs are read in the order {','.join(single)}"
            assumed.append(Assumption(what, "--model-output"))
            return single
        return self.names or (_likeliest_output(shapes, assumed),)


def _likeliest_output(shapes: Mapping[str, Sequence[int]], assumed: list[Assumption]) -> str:
    if not shapes:
        raise EdgeuqError("The model returns no floating-point tensor. Export one that has scores.")
    if "logits" in shapes:
        return "logits"
    per_row = {name: shape for name, shape in shapes.items() if 1 <= len(shape) <= 2} or shapes
    # Beside its prediction, a model mostly returns features, which are wider.
    chosen = min(per_row, key=lambda name: (len(per_row[name]) != 2, per_row[name][-1:]))
    if len(per_row) > 1:
        what = f"of the outputs {', '.join(per_row)}, the narrowest, {chosen}, is the prediction"
        assumed.append(Assumption(what, "--model-output"))
    return chosen
