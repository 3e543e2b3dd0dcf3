"""The bench's figures for scores that the caller already has."""

from typing import Any

import numpy as np

from edgeuq.bench.quality.intervals import Resampled
from edgeuq.bench.quality.judgement import Judgement, Outcomes, judge_of
from edgeuq.bench.results import Estimate, Quality
from edgeuq.errors import OptionError
from edgeuq.runtime.given_rows import as_written
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.scores import Scores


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
    judge = judge_of(task.name)
    return judge.judge(Outcomes(measures, judge.reduce(scores, truth)), truth, scores.labels, True)
