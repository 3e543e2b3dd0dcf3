"""Rows that have been checked and preprocessed, ready to be fed in any batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgeuq.arrays import Array

Rows = Array | slice


@dataclass(slots=True)
class Prepared:
    count: int
    feed: Callable[[Rows], dict[str, Array]]  # the model's inputs for those rows
    lengths: Array | None = None  # tokens a row; None where all rows have one shape
    truncated_rows: Sequence[int] = ()  # the positions of texts cut to the model's limit

    @property
    def truncated(self) -> int:
        return len(self.truncated_rows)
