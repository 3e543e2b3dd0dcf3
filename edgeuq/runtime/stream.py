"""Scoring a stream of chunks in input order, with memory that does not grow with the file."""

import dataclasses
from collections.abc import Callable, Generator, Iterable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError
from edgeuq.runtime.encoded import OnRows
from edgeuq.runtime.plan import ScorePlan, rows_at_once
from edgeuq.tables import Rows
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws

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
    chunk, draws = _draw_good_rows(plan, chunk, skip_bad_rows, on_rows)
    scores = plan.summarise(draws)
    return Scored(chunk, scores.fields(), scores.truncated)


def score_good_rows(plan: ScorePlan, rows: Rows) -> Scores:
    """Rows in memory, with the bad ones skipped. In parts, since each makes its part run again."""
    parts = [_draw_good_rows(plan, part, True) for part in rows.pieces(rows_per_part(plan))]
    drawn = [draws for part, draws in parts if len(part)] or [plan.no_draws()]
    starts = np.cumsum([0, *(len(each.samples) for each in drawn)]).tolist()
    joined = Draws(
        np.concatenate([each.samples for each in drawn]),
        np.concatenate([each.noise_free for each in drawn]),
        {name: np.concatenate([each.views[name] for each in drawn]) for name in drawn[0].views},
        [start + at for each, start in zip(drawn, starts, strict=False) for at in each.cut],
        unseen=[
            start + at for each, start in zip(drawn, starts, strict=False) for at in each.unseen
        ],
    )
    errors = {number - 1: why for part, _ in parts for number, why in part.errors.items()}
    return plan.summarise(joined, errors, np.concatenate([part.numbers for part, _ in parts]) - 1)


def _draw_good_rows(
    plan: ScorePlan, rows: Rows, skip_bad_rows: bool, on_rows: OnRows = None
) -> tuple[Rows, Draws]:
    """The rows, with any that fail only now among their `errors`, and the draws of the rest."""
    while len(rows):
        try:
            return rows, plan.draw(rows.inputs, on_rows)
        except BadRowError as error:
            if not skip_bad_rows:
                raise rows.named(error) from error
            rows = rows.without(error)
    return rows, plan.no_draws()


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
