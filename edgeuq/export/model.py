"""What the exporter needs of a source, whether it is a PyTorch module or an ONNX file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.bundle import ModelInput, Site
from edgeuq.errors import EdgeuqError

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
    notes: list[str]  # choices that the user should hear of

    def arguments(self) -> Sequence[Argument]: ...

    def run(self, feed: Feed) -> Array:
        """The model's output with dropout off."""

    def capture(self, inputs: Sequence[ModelInput], feed: Feed) -> Captured: ...


def choose_output(shapes: Mapping[str, Sequence[int]], named: str | None, notes: list[str]) -> str:
    """Which of a model's outputs is its prediction. Unnamed ones go by their position."""
    if named is not None:
        if named not in shapes:
            raise EdgeuqError(
                f"The model has no output {named!r}. Give --model-output one of: "
                f"{', '.join(shapes)}."
            )
        return named
    if not shapes:
        raise EdgeuqError("The model returns no floating-point tensor. Export one that has scores.")
    if "logits" in shapes:
        return "logits"
    per_row = {name: shape for name, shape in shapes.items() if 1 <= len(shape) <= 2} or shapes
    # Beside its prediction, a model mostly returns features, which are wider.
    chosen = min(per_row, key=lambda name: (len(per_row[name]) != 2, per_row[name][-1:]))
    if len(per_row) > 1:
        notes.append(
            f"The model has the outputs {', '.join(per_row)}; {chosen}, the narrowest, is taken "
            "as its prediction. Name another with --model-output."
        )
    return chosen
