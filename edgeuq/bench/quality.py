"""How good the answers are, whatever their task: those of some plans, or scores at hand."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.bench.intervals import Resampled, bootstrap
from edgeuq.bench.results import Estimate, MeasureQuality, Quality
from edgeuq.bench.tasks import JUDGES
from edgeuq.bench.tasks.judge import Judgement, Outcomes, PerRow, Reduce, deferral_figures
from edgeuq.errors import OptionError
from edgeuq.runtime.fitted_parts import read_calibration
from edgeuq.runtime.inputs import ShowStep, as_written
from edgeuq.runtime.plan import ScorePlan, make_rules
from edgeuq.tables import Rows
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.limits import ErrorTests
from edgeuq.uncertainty.scores import Scores


def measure_quality(
    plans: Sequence[ScorePlan],
    data: Rows,
    ood: Rows | None,
    max_error: float,
    on_progress: ShowStep,
) -> list[Judgement]:
    manifest = plans[0].engine.bundle.manifest
    task = JUDGES[manifest.task.name]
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
    levels = metrics.tie_levels(np.concatenate([known, novel]))
    is_novel = np.arange(len(levels)) >= len(known)
    return bootstrap(
        lambda rows: {
            "ood_auroc": metrics.tally(levels[rows], is_novel[rows]).auroc(),
            "ood_fpr95": metrics.fpr_at_95_tpr(levels[rows], is_novel[rows]),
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


@dataclass(frozen=True)
class ErrorLimit:
    max_error: float
    uncertain_above: float

    def figures(self, uncertainty: Array, wrong: Array) -> dict[str, Estimate]:
        limit = Estimate(self.max_error, self.max_error, self.max_error)
        return {"max_error": limit} | deferral_figures(uncertainty <= self.uncertain_above, wrong)


def error_limits(plan: ScorePlan, asked: float) -> dict[str, ErrorLimit]:
    """By measure: the limit that was asked for, or else the nearest that `score` would accept.

    The calibration rows alone decide, so the bench's rows remain a fair test of it.
    """
    fit = read_calibration(plan.bundle, plan.sampling) if plan.calibrated else None
    if fit is None:
        return {}
    limits = {}
    for measure in (name for name in plan.measures if name in fit.measures):
        tests = ErrorTests(*fit.ranked(measure))
        level = asked if tests.threshold(asked) is not None else tests.least_error(asked)
        options = replace(plan.options, measure=measure, max_error=level)
        with suppress(OptionError):  # novelty was fitted again since, and its thresholds are void
            deferral = make_rules(plan.bundle, plan.sampling, options).deferral
            if level and deferral and deferral.uncertain_above is not None:
                limits[measure] = ErrorLimit(level, deferral.uncertain_above)
    return limits


def evaluate(scores: Scores, labels: Any, measures: Any = None) -> Quality:
    """Every figure of the bench but latency, with 95% intervals, for these measures or for all.

    `labels` holds each row's class, as a name or an index, or its target.
    """
    chosen = [measures] if isinstance(measures, str) else measures
    names = scores.measures if chosen is None else [name.replace("-", "_") for name in chosen]
    if unknown := [name for name in names if name not in scores.measures]:
        raise OptionError(
            f"These scores have no measure {unknown[0]}. Choose from: {', '.join(scores.measures)}."
        )
    return _judge(scores, labels, {name: getattr(scores, name) for name in names}).quality


def compare(scores: Scores, baseline: Scores, labels: Any) -> dict[str, Estimate]:
    """Each figure of `scores` less that of `baseline` on the same rows, with a paired interval.

    Figures that rank rows, such as `error_auroc`, rank them by each one's `uncertainty`.
    """
    if (len(scores), scores.labels) != (len(baseline), baseline.labels):
        raise OptionError("These scores differ in their rows or classes. Score the same rows.")
    own, other = (
        _judge(each, labels, {"": each.uncertainty} if each.measures else {}).resampled
        for each in (scores, baseline)
    )
    return {
        key[0]: Resampled(
            found.value - other[key].value, found.replicates - other[key].replicates
        ).estimate()
        for key, found in own.items()
        if key in other
    }


def _judge(scores: Scores, labels: Any, measures: dict[str, Any]) -> Judgement:
    task, count = TASK_OF_KIND[scores._summary.output.kind], len(scores)
    written = as_written(labels, count, scores.labels if task.lists_labels else ())
    truth = task.read_truth(written, np.arange(1, count + 1), scores.labels)
    judge = JUDGES[task.name]
    return judge.judge(Outcomes(measures, judge.reduce(scores, truth)), truth, scores.labels, True)
