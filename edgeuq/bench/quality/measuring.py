"""The quality of some plans on one bundle, whatever their task."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.quality.intervals import Resampled, bootstrap
from edgeuq.bench.quality.judgement import Judgement, judge_of
from edgeuq.bench.quality.outcomes import Outcomes, gather_outcomes
from edgeuq.bench.results import MeasureQuality, Quality
from edgeuq.runtime.given_rows import ShowStep
from edgeuq.runtime.plan import ScorePlan
from edgeuq.tables import Rows
from edgeuq.uncertainty import ranking


def measure_quality(
    plans: Sequence[ScorePlan], data: Rows, ood: Rows | None, on_progress: ShowStep
) -> list[Judgement]:
    manifest = plans[0].engine.bundle.manifest
    task = judge_of(manifest.task.name)
    passes = len({plan.engine for plan in plans})
    done, total = 0, passes * (len(data) + len(ood or ()))

    def advance(rows: int) -> None:
        nonlocal done
        done += rows
        on_progress("scoring", done / total)

    known = gather_outcomes(plans, data, task.reduce, advance)
    novel = gather_outcomes(plans, ood, task.reduce, advance) if ood else None
    judgements = []
    for at, outcomes in enumerate(known):
        on_progress("resampling", at / len(known))
        judgement = Judgement(Quality())
        if data.truth is not None:
            judgement = task.judge(outcomes, data.truth, manifest.labels, False)
        judgements.append(_with_ood(judgement, outcomes, novel[at]) if novel else judgement)
    return judgements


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
