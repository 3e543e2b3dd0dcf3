"""Scoring a stream of chunks in input order, with memory that does not grow with the file."""

import dataclasses
from collections.abc import Callable, Generator, Iterable

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError
from edgeuq.runtime.plan import ScorePlan, rows_at_once
from edgeuq.tables import Rows

# Called with the rows done so far, and the share of the input that they are, where known.
OnProgress = Callable[[int, float | None], None]


@dataclasses.dataclass(frozen=True)
class Scored:
    """Consecutive rows, and the fields of those that were not skipped."""

    chunk: Rows
    fields: dict[str, Array]
    truncated: int


def score_chunks(
    plan: ScorePlan, chunks: Iterable[Rows], skip_bad_rows: bool, on_progress: OnProgress
) -> Generator[Scored, None, None]:
    progress = Progress(on_progress)
    for chunk in chunks:
        progress.begin(chunk)
        for part in chunk.pieces(rows_per_part(plan)):
            yield score_part(plan, part, skip_bad_rows, progress.advance)


def score_part(
    plan: ScorePlan,
    chunk: Rows,
    skip_bad_rows: bool,
    on_rows: Callable[[int], None] | None = None,
) -> Scored:
    while len(chunk):
        try:
            scores = plan.score(chunk.inputs, on_rows)
        except BadRowError as error:
            if not skip_bad_rows:
                raise chunk.named(error) from error
            chunk = chunk.without(error)
        else:
            return Scored(chunk, scores.fields(), scores.truncated)
    return Scored(chunk, plan.no_scores().fields(), 0)


class Progress:
    def __init__(self, on_progress: OnProgress) -> None:
        self._on_progress = on_progress
        self._done = 0
        self._read = 0
        self._fraction_read: float | None = None

    def begin(self, chunk: Rows) -> None:
        self._done = self._read
        self._read += len(chunk)
        self._fraction_read = chunk.fraction_read

    def advance(self, rows: int) -> None:
        self._done = min(self._done + rows, self._read)
        fraction = self._fraction_read and self._fraction_read * self._done / self._read
        self._on_progress(self._done, fraction)


def rows_per_part(plan: ScorePlan) -> int:
    return min(rows_at_once(plan), plan.engine.modality.rows_at_once)
