"""The quality of some plans on one bundle, whatever their task."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.bench.quality.intervals import Resampled, bootstrap
from edgeuq.bench.quality.judgement import Judgement, Outcomes, PerRow, Reduce, judge_of
from edgeuq.bench.quality.limits import error_limits
from edgeuq.bench.results import MeasureQuality, Quality
from edgeuq.runtime.given_rows import ShowStep
from edgeuq.runtime.plan import ScorePlan
from edgeuq.tables import Rows
from edgeuq.uncertainty import ranking


def measure_quality(
    plans: Sequence[ScorePlan],
    data: Rows,
    ood: Rows | None,
    max_error: float,
    on_progress: ShowStep,
) -> list[Judgement]:
    manifest = plans[0].engine.bundle.manifest
    task = judge_of(manifest.task.name)
    passes = len({plan.engine for plan in plans})
    done, total = 0, passes * (len(data) + len(ood or ()))

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        on_progress("scoring", done / total)

    known = _gather_outcomes(plans, data, task.reduce, advance)
    novel = _gather_outcomes(plans, ood, task.reduce, advance) if ood else None
    judgements = []
    for at, outcomes in enumerate(known):
        on_progress("resampling", at / len(known))
        judgement = Judgement(Quality())
        if data.truth is not None:
            judgement = task.judge(outcomes, data.truth, manifest.labels, False)
            judgement = _with_limits(judgement, outcomes, plans[at], max_error)
        judgements.append(_with_ood(judgement, outcomes, novel[at]) if novel else judgement)
    return judgements


def _with_limits(
    judgement: Judgement, outcomes: Outcomes, plan: ScorePlan, max_error: float
) -> Judgement:
    if judgement.wrong is None:
        return judgement
    measures = dict(judgement.quality.measures)
    for name, limit in error_limits(plan, max_error).items():
        figures = measures[name].metrics | limit.figures(outcomes.measures[name], judgement.wrong)
        measures[name] = dataclasses.replace(measures[name], metrics=figures)
    quality = dataclasses.replace(judgement.quality, measures=measures)
    return dataclasses.replace(judgement, quality=quality)


def _with_ood(judgement: Judgement, known: Outcomes, novel: Outcomes) -> Judgement:
    measures, resampled = dict(judgement.quality.measures), dict(judgement.resampled)
    for name, uncertainty in known.measures.items():
        found = _finding_novel_rows(uncertainty, novel.measures[name])
        resampled |= {(metric, name): each for metric, each in found.items()}
        before = measures.get(name, MeasureQuality())
        figures = before.metrics | {metric: each.estimate() for metric, each in found.items()}
        measures[name] = dataclasses.replace(before, metrics=figures)
    return Judgement(dataclasses.replace(judgement.quality, measures=measures), resampled)


def _finding_novel_rows(known: Array, novel: Array) -> dict[str, Resampled]:
    levels = ranking.tie_levels(np.concatenate([known, novel]))
    is_novel = np.arange(len(levels)) >= len(known)
    return bootstrap(
        lambda rows: {
            "ood_auroc": ranking.tally(levels[rows], is_novel[rows]).auroc(),
            "ood_fpr95": ranking.fpr_at_95_tpr(levels[rows], is_novel[rows]),
        },
        len(known),
        len(novel),
    )


def _gather_outcomes(
    plans: Sequence[ScorePlan],
    dataset: Rows,
    reduce: Reduce,
    on_progress: Callable[[int], None],
) -> list[Outcomes]:
    """One pass through each engine for all of its methods, keeping only what the task needs."""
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
