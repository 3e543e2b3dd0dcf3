"""One pass through each engine for all of its methods, keeping only a few numbers a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.runtime.plan import ScorePlan
from edgeuq.tables import Rows
from edgeuq.uncertainty.scores import Scores

PerRow = dict[str, Array]  # each [rows]
Reduce = Callable[[Scores, Array], PerRow]  # from scores and the truth


@dataclass(frozen=True)
class Outcomes:
    """How one plan fared on each row."""

    measures: PerRow
    answers: PerRow  # the task's own columns; none without labels


def gather_outcomes(
    plans: Sequence[ScorePlan],
    dataset: Rows,
    reduce: Reduce,
    on_progress: Callable[[int], None],
) -> list[Outcomes]:
    found: dict[ScorePlan, Outcomes] = {}
    for engine in dict.fromkeys(plan.engine for plan in plans):
        own = [plan for plan in plans if plan.engine is engine]
        found.update(zip(own, _in_one_pass(own, dataset, reduce, on_progress), strict=True))
    return [found[plan] for plan in plans]


def _in_one_pass(
    plans: Sequence[ScorePlan],
    dataset: Rows,
    reduce: Reduce,
    on_progress: Callable[[int], None],
) -> list[Outcomes]:
    engine = plans[0].engine
    methods = {plan.method.sampling: plan.method for plan in plans}
    views = tuple(dict.fromkeys(view for plan in plans for view in plan.views))
    measures: list[list[PerRow]] = [[] for _ in plans]
    answers: list[list[PerRow]] = [[] for _ in plans]
    for piece in dataset.pieces(piece_size(*plans)):
        with piece.naming_bad_rows():
            prepared = engine.prepare(piece.inputs)
            drawn = engine.draw(prepared, tuple(methods.values()), views, on_progress)
        draws = dict(zip(methods, drawn, strict=True))
        for at, plan in enumerate(plans):
            scores = plan.summarise(draws[plan.method.sampling])
            measures[at].append({name: getattr(scores, name) for name in plan.measures})
            answers[at].append({} if piece.truth is None else reduce(scores, piece.truth))
    return [Outcomes(_joined(m), _joined(a)) for m, a in zip(measures, answers, strict=True)]


def _joined(pieces: list[PerRow]) -> PerRow:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
