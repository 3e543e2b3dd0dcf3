"""One pass through each engine for all of its methods, keeping only a few numbers a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import Dataset
from edgeuq.bench.variants import rows_at_once
from edgeuq.runtime.request import Request
from edgeuq.uncertainty.scores import Scores

Columns = dict[str, Array]  # each [rows]
Reduce = Callable[[Scores, Array], Columns]  # from scores and the truth


@dataclass(frozen=True)
class Outcomes:
    """How one request fared on each row."""

    measures: Columns
    answers: Columns  # the task's own columns; none without labels


def gather_outcomes(
    requests: Sequence[Request],
    dataset: Dataset,
    reduce: Reduce,
    on_progress: Callable[[int], None],
) -> list[Outcomes]:
    found: dict[Request, Outcomes] = {}
    for engine in dict.fromkeys(request.engine for request in requests):
        own = [request for request in requests if request.engine is engine]
        found.update(zip(own, _in_one_pass(own, dataset, reduce, on_progress), strict=True))
    return [found[request] for request in requests]


def _in_one_pass(
    requests: Sequence[Request],
    dataset: Dataset,
    reduce: Reduce,
    on_progress: Callable[[int], None],
) -> list[Outcomes]:
    engine = requests[0].engine
    methods = {request.method.sampling: request.method for request in requests}
    views = tuple(dict.fromkeys(view for request in requests for view in request.views))
    measures: list[list[Columns]] = [[] for _ in requests]
    answers: list[list[Columns]] = [[] for _ in requests]
    for piece in dataset.pieces(rows_at_once(requests)):
        with piece.naming_bad_rows():
            prepared = engine.prepare(piece.inputs)
            drawn = engine.draw(prepared, tuple(methods.values()), views, on_progress)
        draws = dict(zip(methods, drawn, strict=True))
        for at, request in enumerate(requests):
            scores = request.summarise(draws[request.method.sampling])
            measures[at].append({name: getattr(scores, name) for name in request.measures})
            answers[at].append({} if piece.truth is None else reduce(scores, piece.truth))
    return [Outcomes(_joined(m), _joined(a)) for m, a in zip(measures, answers, strict=True)]


def _joined(pieces: list[Columns]) -> Columns:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
