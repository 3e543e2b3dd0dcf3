"""What a reader is asked for, and what it gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from edgeuq.arrays import Array

Inputs = list[str] | list[tuple[str, str]] | list[Path] | Array


@dataclass(frozen=True)
class RowSpec:
    """What one row of a model's input is."""

    kind: Literal["text", "numbers", "image"]
    shape: tuple[int | None, ...] = ()  # of one row of numbers; None is an axis of any length
    features: tuple[str, ...] = ()  # the numbers' column names, where the bundle stores them
    pairs: bool = False  # whether the tokenizer can take a second text


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a data file. Each field is the flag of the same name."""

    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    header: bool = True
    encoding: str = "utf-8"
    input_format: str | None = None
    keep: tuple[str, ...] = ()
    on_error: Literal["stop", "skip"] = "stop"


@dataclass(frozen=True)
class Chunk:
    """Consecutive data rows. `rows`, `inputs` and `labels` cover the good ones only."""

    rows: Array  # each row's number in the file, from 1
    inputs: Inputs
    labels: list[str] | None = None  # as written; None where the data has none
    kept: dict[str, list[Any]] = field(default_factory=dict)  # all rows, skipped ones too
    errors: dict[int, str] = field(default_factory=dict)  # a skipped row's number, and why
    fraction_read: float | None = None  # of the whole input, where its size is known

    def take(self, positions: Array) -> "Chunk":
        """The good rows at these positions."""
        inputs: Any = self.inputs
        return Chunk(
            self.rows[positions],
            [inputs[at] for at in positions] if isinstance(inputs, list) else inputs[positions],
            self.labels and [self.labels[at] for at in positions],
        )
