"""How good the answers are, whatever their task: those of some plans, or scores at hand."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.bench.events import with_events
from edgeuq.bench.intervals import Resampled, bootstrap, share
from edgeuq.bench.results import Estimate, MeasureQuality, Quality, Settings
from edgeuq.bench.tasks import JUDGES
from edgeuq.bench.tasks.judge import Judgement, Outcomes, PerRow, Reduce, deferral_figures
from edgeuq.errors import OptionError
from edgeuq.runtime.fitted_parts import read_calibration
from edgeuq.runtime.inputs import ShowStep, as_written, read_groups
from edgeuq.runtime.plan import ScorePlan, make_rules
from edgeuq.tables import Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.tasks.task import Task, kinds_of, read_open_truth
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.evidence import Groups, among
from edgeuq.uncertainty.groups import copies_among, find_groups
from edgeuq.uncertainty.limits import UNCERTAIN
from edgeuq.uncertainty.scores import Scores


def measure_quality(
    plans: Sequence[ScorePlan],
    data: Rows,
    ood: Rows | None,
    settings: Settings,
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
    judgements, grouped = [], _with_groups(known[0], data, manifest.task)
    for at, outcomes in enumerate(known):
        on_progress("resampling", at / len(known))
        outcomes = replace(grouped, measures=outcomes.measures, answers=outcomes.answers)
        judgement = Judgement(Quality())
        if data.truth is not None:
            judgement = task.judge(outcomes, data.truth, manifest.labels, False)
            judgement = _with_limits(judgement, outcomes, plans[at], data.truth, settings)
            if data.moments is not None and judgement.wrong is not None:
                given = plans[at], data.moments, outcomes.answers["predicted"], data.truth
                judgement = replace(judgement, quality=with_events(judgement.quality, *given))
        judgements.append(_with_ood(judgement, outcomes, novel[at]) if novel else judgement)
    return judgements


def _with_groups(first: Outcomes, data: Rows, task: Task) -> Outcomes:
    """By the first plan alone, so that all plans get the same resamples."""
    if data.truth is None or data.unknown is None:
        return replace(first, groups=data.groups)
    copies = copies_among(row_hashes(data.inputs), data.truth)
    found = find_groups(data.groups, copies, kinds_of(task, data.truth), first.answers["misfit"])
    return replace(first, groups=found.groups, unknown=data.unknown != "")


def _with_limits(
    judgement: Judgement, outcomes: Outcomes, plan: ScorePlan, truth: Array, settings: Settings
) -> Judgement:
    has_all = all(getattr(plan.options, name) for name in settings.other_limits)
    if judgement.wrong is None or not has_all:
        return judgement
    measures, figures = dict(judgement.quality.measures), dict(judgement.quality.metrics)
    limits = {} if settings.max_error is None else error_limits(plan, settings.max_error)
    for name, limit in limits.items():
        own = measures[name].metrics | limit.figures(outcomes, name, judgement.wrong)
        measures[name] = replace(measures[name], metrics=own)
    # Before any limit on errors defers more, so that it bounds the misses of every measure.
    is_kept, predicted = outcomes.answers["kept_by_others"], outcomes.answers["predicted"]
    for name, label in zip(
        settings.max_miss or (), plan.deferral.miss_limits if plan.deferral else (), strict=True
    ):
        has, is_given = (e[:, label] if e.ndim > 1 else e == label for e in (truth, predicted))
        if has.any():
            figures[f"missed:{name}"] = share(
                (is_kept & ~is_given)[has], among(outcomes.groups, has)
            )
    return replace(
        judgement, quality=replace(judgement.quality, metrics=figures, measures=measures)
    )


def _with_ood(judgement: Judgement, known: Outcomes, novel: Outcomes) -> Judgement:
    measures = dict(judgement.quality.measures)
    for name, uncertainty in known.measures.items():
        found = _finding_novel_rows(uncertainty, novel.measures[name], known.groups)
        before = measures.get(name, MeasureQuality())
        figures = before.metrics | {metric: each.estimate() for metric, each in found.items()}
        measures[name] = replace(before, metrics=figures)
    return replace(judgement, quality=replace(judgement.quality, measures=measures))


def _finding_novel_rows(known: Array, novel: Array, groups: Groups) -> dict[str, Resampled]:
    levels = metrics.tie_levels(np.concatenate([known, novel]))
    is_novel = np.arange(len(levels)) >= len(known)
    return bootstrap(
        lambda rows: {
            "ood_auroc": metrics.tally(levels[rows], is_novel[rows]).auroc(),
            "ood_fpr95": metrics.fpr_at_95_tpr(levels[rows], is_novel[rows]),
        },
        len(known),
        len(novel),
        groups=groups,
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
        if table := plans[0].table:
            drawn = [
                replace(each, unseen=tuple(table.cells.unseen(piece.inputs))) for each in drawn
            ]
        draws = dict(zip(methods, drawn, strict=True))
        for at, plan in enumerate(plans):
            scores = plan.summarise(draws[plan.method.sampling])
            measures[at].append(_rankings(scores, plan.measures))
            answers[at].append({})
            if piece.truth is not None:
                task, raw = plan.bundle.manifest.task, scores._summary.uncalibrated()
                answers[at][-1] = reduce(scores, piece.truth) | {
                    "misfit": task.misfit(raw, piece.truth),
                    "cut": np.isin(np.arange(len(piece)), prepared.truncated_rows),
                    "kept_by_others": _kept_by_other_limits(scores),
                }
    return [Outcomes(_joined(m), _joined(a)) for m, a in zip(measures, answers, strict=True)]


def _kept_by_other_limits(scores: Scores) -> Array:
    """Than that on errors, whose reason a row has only if no other applies."""
    if not hasattr(scores, "defer"):
        return np.ones(len(scores), bool)
    return np.asarray(~scores.defer | (scores.defer_reason == UNCERTAIN))


def _rankings(scores: Scores, measures: Sequence[str]) -> PerRow:
    """Those that rank rows, which a `std` for each of several targets does not."""
    return {name: each for name in measures if (each := getattr(scores, name)).ndim == 1}


def _joined(pieces: list[PerRow]) -> PerRow:
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


@dataclass(frozen=True)
class ErrorLimit:
    max_error: float
    uncertain_above: float
    defers_cut: bool

    def figures(self, outcomes: Outcomes, measure: str, wrong: Array) -> dict[str, Estimate]:
        limit = Estimate(self.max_error, self.max_error, self.max_error)
        accepted = outcomes.measures[measure] <= self.uncertain_above
        accepted &= (
            ~(outcomes.answers["cut"] & self.defers_cut) & outcomes.answers["kept_by_others"]
        )
        return {"max_error": limit} | deferral_figures(accepted, wrong, outcomes.groups)


def error_limits(plan: ScorePlan, asked: float) -> dict[str, ErrorLimit]:
    """By measure: the limit that was asked for, or else the nearest that `score` would accept.

    The calibration rows alone decide, so the bench's rows remain a fair test of it.
    """
    fit = read_calibration(plan.bundle, plan.sampling) if plan.calibrated else None
    if fit is None:
        return {}
    limits = {}
    for measure in (name for name in plan.measures if name in fit.measures):
        tests = fit.error_tests(measure)
        level = asked if tests.threshold(asked) is not None else tests.least_error(asked)
        options = replace(plan.options, measure=measure, max_error=level)
        with suppress(OptionError):  # novelty was fitted again since, and its thresholds are void
            deferral = make_rules(plan.bundle, plan.sampling, options).deferral
            if level and deferral and deferral.uncertain_above is not None:
                limits[measure] = ErrorLimit(level, deferral.uncertain_above, deferral.defers_cut)
    return limits


def evaluate(scores: Scores, labels: Any, measures: Any = None, *, groups: Any = None) -> Quality:
    """Every figure of the bench but latency, with 95% intervals, for these measures or for all.

    `labels` holds each row's class, as a name or an index, or its target. `groups` has a value
    for each row, which is the same for rows that belong together.
    """
    chosen = [measures] if isinstance(measures, str) else measures
    names = scores.measures if chosen is None else [name.replace("-", "_") for name in chosen]
    if unknown := [name for name in names if name not in scores.measures]:
        raise OptionError(
            f"These scores have no measure {unknown[0]}. Choose from: {', '.join(scores.measures)}."
        )
    return _judge(scores, labels, _rankings(scores, names), groups).quality


def compare(
    scores: Scores, baseline: Scores, labels: Any, *, groups: Any = None
) -> dict[str, Estimate]:
    """Each figure of `scores` less that of `baseline` on the same rows, with a paired interval.

    Figures that rank rows, such as `error_auroc`, rank them by each one's `uncertainty`.
    """
    if (len(scores), scores.labels) != (len(baseline), baseline.labels):
        raise OptionError("These scores differ in their rows or classes. Score the same rows.")
    own, other = (
        _judge(each, labels, {"": each.uncertainty} if each.measures else {}, groups).resampled
        for each in (scores, baseline)
    )
    return {
        key[0]: Resampled(
            found.value - other[key].value, found.replicates - other[key].replicates
        ).estimate()
        for key, found in own.items()
        if key in other
    }


def _judge(scores: Scores, labels: Any, measures: dict[str, Any], groups: Any) -> Judgement:
    task, rows = TASK_OF_KIND[scores._summary.output.kind], Rows.numbered(range(len(scores)))
    written = as_written(labels, len(rows), task, scores.labels)
    truth, unknown = read_open_truth(task, written, rows.numbers, scores.labels)
    judge, groups = JUDGES[task.name], None if groups is None else read_groups(groups, rows, None)
    outcomes = Outcomes(measures, judge.reduce(scores, truth), groups, unknown != "")
    return judge.judge(outcomes, truth, scores.labels, True)
