"""Judging a model that predicts a number."""

from collections.abc import Sequence

from edgeuq.arrays import Array
from edgeuq.bench.intervals import bootstrap
from edgeuq.bench.judgement import Judgement
from edgeuq.bench.outcomes import Columns, Outcomes
from edgeuq.bench.results import Quality
from edgeuq.uncertainty.metrics import root_mean_squared_error
from edgeuq.uncertainty.scores import Scores


def reduce(scores: Scores, targets: Array) -> Columns:
    return {"predicted": scores.prediction}


def judge(outcomes: Outcomes, targets: Array, names: Sequence[str]) -> Judgement:
    predicted = outcomes.answers["predicted"]
    overall = bootstrap(
        lambda rows: {"rmse": root_mean_squared_error(predicted[rows], targets[rows])}, len(targets)
    )
    return Judgement(Quality(metrics={name: each.estimate() for name, each in overall.items()}))
