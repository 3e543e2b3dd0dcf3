"""Scoring a stream of chunks in input order, with memory that does not grow with the file."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, EdgeuqError
from edgeuq.runtime.plan import ScorePlan, rows_at_once
from edgeuq.tables import Chunk

_IMAGES = 32  # a bad image is only found in its batch, which is then scored again without it

# Called with the rows done so far, and the share of the input that they are, where known.
OnProgress = Callable[[int, float | None], None]


@dataclasses.dataclass(frozen=True)
class Scored:
    """Consecutive rows, and the fields of those that were not skipped."""

    chunk: Chunk
    fields: dict[str, Array]
    truncated: int


def score_chunks(
    plan: ScorePlan, chunks: Iterable[Chunk], skip_bad_rows: bool, on_progress: OnProgress
) -> Generator[Scored, None, None]:
    progress = Progress(on_progress)
    for chunk in chunks:
        progress.begin(chunk)
        for part in split(chunk, rows_per_part(plan)):
            yield score_part(plan, part, skip_bad_rows, progress.advance)


def score_part(
    plan: ScorePlan,
    chunk: Chunk,
    skip_bad_rows: bool,
    on_rows: Callable[[int], None] | None = None,
) -> Scored:
    while len(chunk.rows):
        try:
            scores = plan.score(chunk.inputs, on_rows)
        except BadRowError as error:
            if not skip_bad_rows:
                raise numbered(error, chunk.rows) from error
            chunk = without(chunk, error)
        else:
            return Scored(chunk, scores.fields(), scores.truncated)
    return Scored(chunk, plan.no_scores().fields(), 0)


def numbered(error: BadRowError, rows: Array) -> EdgeuqError:
    """The same error, with the row's number in its file."""
    return EdgeuqError(f"Row {rows[error.position]}: {error.reason}")


class Progress:
    def __init__(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._done = 0
        self._read = 0
        self._fraction_read: float | None = None

    def begin(self, chunk: Chunk) -> None:
        self._done = self._read
        self._read += len(chunk.rows)
        self._fraction_read = chunk.fraction_read

    def advance(self, rows: int) -> None:
        self._done = min(self._done + rows, self._read)
        fraction = self._fraction_read and self._fraction_read * self._done / self._read
        self._on_progress(self._done, fraction)


def split(chunk: Chunk, size: int) -> Iterator[Chunk]:
    if len(chunk.rows) <= size:
        yield chunk
        return
    numbers = np.union1d(chunk.rows, np.array(list(chunk.errors), np.int64))
    for start in range(0, len(numbers), size):
        first, last = numbers[start : start + size][[0, -1]]
        good = slice(*np.searchsorted(chunk.rows, [first, last + 1]))
        yield Chunk(
            rows=chunk.rows[good],
            inputs=chunk.inputs[good],
            kept={name: values[start : start + size] for name, values in chunk.kept.items()},
            errors={row: why for row, why in chunk.errors.items() if first <= row <= last},
        )


def without(chunk: Chunk, error: BadRowError) -> Chunk:
    inputs = chunk.inputs.copy()
    if isinstance(inputs, np.ndarray):
        inputs = np.delete(inputs, error.position, axis=0)
    else:
        del inputs[error.position]
    errors = chunk.errors | {int(chunk.rows[error.position]): str(numbered(error, chunk.rows))}
    rows = np.delete(chunk.rows, error.position)
    return dataclasses.replace(chunk, rows=rows, inputs=inputs, errors=dict(sorted(errors.items())))


def rows_per_part(plan: ScorePlan) -> int:
    rows = rows_at_once(plan)
    return min(rows, _IMAGES) if plan.engine.spec.kind == "image" else rows
