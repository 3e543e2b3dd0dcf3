"""Rows of data, wherever they came from, and the options for reading them from a file."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import file_digest
from edgeuq.errors import BadRowError, OptionError, RowError
from edgeuq.spelling import option
from edgeuq.tables.table import FileContent

Inputs = (
    list[Any] | Array
)  # a list of texts, pairs of them, paths or arrays; or an array of numbers


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read rows.

    Each field is the flag of the same name, and `header=False` is `--no-header`. `sample_rate`
    and `frames` have no flags, since they describe arrays in memory.
    """

    text_column: str | None = None
    pair_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    hop: float | None = None  # between a recording's windows: in samples, or for sound in seconds
    header: bool = True
    encoding: str = "utf-8"
    input_format: str | None = None
    keep: tuple[str, ...] = ()
    on_error: Literal["stop", "skip"] = "stop"
    sample_rate: int | None = None  # the rate, in Hz, of audio that is given as arrays
    frames: Literal["rgb", "bgr"] = "rgb"  # the order of the colours of images given as arrays

    def __post_init__(self) -> None:
        for name, choices in (("on_error", ("stop", "skip")), ("frames", ("rgb", "bgr"))):
            if (chosen := getattr(self, name)) not in choices:
                raise OptionError(f"`{name}` must be {' or '.join(choices)}, not {chosen!r}.")
        if self.hop is not None and not (isinstance(self.hop, Real) and 0 < self.hop < 2**53):
            raise OptionError(f"{option('--hop')} must be a number above 0, not {self.hop!r}.")


def named_aside(options: ReadOptions) -> list[str]:
    """The columns that are named as something other than the input."""
    return [name for name in (*options.keep, options.label_column, options.group_column) if name]


@dataclass(frozen=True)
class Rows:
    """`numbers`, `inputs`, `labels` and `truth` cover the good rows only."""

    numbers: Array  # each row's number in its file, from 1
    inputs: Any  # `Inputs`, or rows that are already encoded
    labels: list[str] | None = None  # as written, or as JSON; None where the data has none
    kept: dict[str, list[Any]] = field(default_factory=dict)  # all rows, skipped ones too
    errors: dict[int, str] = field(default_factory=dict)  # a skipped row's number, and why
    fraction_read: float | None = None  # of the whole input, where its size is known
    truth: Array | None = None  # the labels, as the model's task reads them
    source: str = ""  # their file's name, where a message must tell it from another
    columns: tuple[str, ...] = ()  # the names of those that the inputs came from
    groups: Array | None = None  # a number for each row, where the user named them
    unknown: Array | None = None  # with `truth`: a label of each row that the model lacks, or ""
    moments: Array | None = None  # of `MOMENT`, where the rows are windows of recordings

    @classmethod
    def numbered(cls, inputs: Any, labels: list[str] | None = None) -> "Rows":
        return cls(np.arange(1, len(inputs) + 1), inputs, labels)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def is_good(self) -> Array:
        """For these rows and the skipped ones, in the order of their kept cells."""
        return np.isin(np.sort(np.append(self.numbers, list(self.errors))), self.numbers)

    def take(self, positions: Array) -> "Rows":
        """The good rows at these positions."""
        inputs = self.inputs
        return Rows(
            self.numbers[positions],
            [inputs[at] for at in positions] if isinstance(inputs, list) else inputs[positions],
            self.labels and [self.labels[at] for at in positions],
            truth=None if self.truth is None else self.truth[positions],
            source=self.source,
            columns=self.columns,
            groups=None if self.groups is None else self.groups[positions],
            unknown=None if self.unknown is None else self.unknown[positions],
            moments=None if self.moments is None else self.moments[positions],
        )

    def pieces(self, size: int) -> Iterator["Rows"]:
        """In order, with at most `size` rows each. A skipped row keeps its place."""
        if len(self) <= size:
            yield self
            return
        skipped = np.array(sorted(self.errors), np.int64)
        # For each row, good or skipped, its number if it was skipped and else 0.
        every = np.insert(
            np.zeros(len(self), np.int64), self.numbers.searchsorted(skipped), skipped
        )
        done = 0
        for start in range(0, len(every), size):
            piece = every[start : start + size]
            good = np.arange(done, done := done + int(np.sum(piece == 0)))
            yield replace(
                self.take(good),
                kept={name: cells[start : start + size] for name, cells in self.kept.items()},
                errors={row: self.errors[row] for row in piece[piece > 0].tolist()},
            )

    def without(self, error: BadRowError) -> "Rows":
        """With the rows that it names among the skipped ones."""
        named = (self.named(BadRowError(at, why)) for at, why in error.reasons.items())
        errors = self.errors | {int(each.row or 0): str(each) for each in named}
        others = self.take(np.delete(np.arange(len(self)), list(error.reasons)))
        return replace(others, kept=self.kept, errors=dict(sorted(errors.items())))

    def named(self, error: BadRowError) -> RowError:
        """The same error, with the row's number in its file."""
        row, where = int(self.numbers[error.position]), self.source and f" of {self.source}"
        return RowError(f"Row {row}{where}: {error.reason}", row)

    @contextmanager
    def naming_bad_rows(self) -> Iterator[None]:
        try:
            yield
        except BadRowError as error:
            raise self.named(error) from error


def row_hashes(inputs: Inputs) -> Array:
    """A uint64 for each row, which is the same in whatever file the row appears."""
    return np.frombuffer(b"".join(map(_digest, inputs)), "<u8")


def _digest(row: Any) -> bytes:
    if not isinstance(row, Path):
        return hashlib.blake2b(_row_bytes(row), digest_size=8).digest()
    with row.open("rb") as file:  # a recording may be larger than the memory
        return file_digest(file, hashlib.blake2b(digest_size=8))


def _row_bytes(row: str | tuple[str, str] | FileContent | Array) -> bytes:
    if isinstance(row, FileContent):
        return row.content
    if isinstance(row, str | tuple):
        return ("\0".join(row) if isinstance(row, tuple) else row).encode("utf-8", "surrogatepass")
    return np.asarray(row, "<f4").tobytes()
