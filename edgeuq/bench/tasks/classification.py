"""Judging a classifier: its labels, its probabilities, its measures and its decisions."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.intervals import Resampled, bootstrap, calibration_error, share
from edgeuq.bench.results import LabelQuality, MeasureQuality, Point, Quality
from edgeuq.bench.tasks.judge import (
    HOLDOUT_PERCENTS,
    Judge,
    Judgement,
    MetricTable,
    Outcomes,
    PerRow,
    decision_figures,
    finding_errors,
    risk_curve,
)
from edgeuq.tasks.classification.metrics import accuracy, brier_losses, log_losses, macro_f1
from edgeuq.tasks.classification.results import Logits
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.evidence import Groups
from edgeuq.uncertainty.metrics import confidence_bins, reliability
from edgeuq.uncertainty.scores import Scores


def reduce(scores: Scores, labels: Array) -> PerRow:
    probabilities = scores.probabilities
    columns = {
        "predicted": cast(Logits, scores._summary).predicted_class,
        "confidence": scores.confidence,
        "nll": log_losses(probabilities, labels),
        "brier": brier_losses(probabilities, labels),
    }
    if hasattr(scores, "set"):
        columns["covered"] = scores.set[np.arange(len(labels)), labels] & (labels >= 0)
        columns["set_size"] = scores.set.sum(axis=1)
    if hasattr(scores, "defer"):
        columns["accepted"] = ~scores.defer
    return columns


def judge(outcomes: Outcomes, labels: Array, names: Sequence[str], thorough: bool) -> Judgement:
    """Intervals for the held-out macro-F1 take several times as long as all the others."""
    columns, groups = outcomes.answers, outcomes.groups
    predicted, confidence = columns["predicted"], columns["confidence"]
    correct = predicted == labels
    means = [name for name in ("nll", "brier", "set_size") if name in columns]
    overall = bootstrap(
        lambda rows: (
            {"accuracy": correct[rows].mean()}
            | {"macro_f1": macro_f1(predicted[rows], labels[rows])}
            | {name: float(np.nanmean(columns[name][rows])) for name in means}
        ),
        len(labels),
        groups=groups,
    )
    figures = {n: each.estimate() for n, each in overall.items()} | {
        "accuracy": share(correct, groups)
    }
    for name, equal_mass in (("ece", False), ("ece_equal_mass", True)):
        bins = confidence_bins(confidence, equal_mass=equal_mass)
        figures[name] = calibration_error(bins, correct - confidence, groups)

    resampled: dict[tuple[str, str | None], Resampled] = {
        (name, None): each for name, each in overall.items()
    }
    measures = {}
    for measure, uncertainty in outcomes.measures.items():
        found = finding_errors(uncertainty, ~correct, groups)
        if thorough:
            found |= _holdout_f1(uncertainty, predicted, labels, groups)
        resampled |= {(metric, measure): each for metric, each in found.items()}
        measures[measure] = MeasureQuality(
            metrics={metric: each.estimate() for metric, each in found.items()},
            curves=_holding_out(uncertainty, predicted, labels),
        )
    counts, claimed, right = (each.tolist() for each in reliability(confidence, correct))
    quality = Quality(
        metrics=figures | decision_figures(columns, correct, groups),
        curves={"reliability": tuple(map(Point, claimed, right, counts))},
        measures=measures,
        labels={
            names[label]: LabelQuality(
                rows=int((chosen := labels == label).sum()),
                accuracy=float(correct[chosen].mean()),
                confidence=float(confidence[chosen].mean()),
            )
            for label in np.unique(labels[labels >= 0])
        },
    )
    return Judgement(quality, resampled, ~correct)


def _holdout_f1(
    uncertainty: Array, predicted: Array, labels: Array, groups: Groups
) -> dict[str, Resampled]:
    def statistics(rows: Array) -> dict[str, float]:
        ranked, answers, truth = uncertainty[rows], predicted[rows], labels[rows]
        return {
            f"holdout_macro_f1_{percent}": macro_f1(
                answers, truth, metrics.holdout_weights(ranked, percent)
            )
            for percent in HOLDOUT_PERCENTS
        }

    return bootstrap(statistics, len(labels), groups=groups)


def _holding_out(
    uncertainty: Array, predicted: Array, labels: Array
) -> dict[str, tuple[Point, ...]]:
    curves = {"risk_coverage": risk_curve(uncertainty, predicted != labels)}
    held = {percent: metrics.holdout_weights(uncertainty, percent) for percent in HOLDOUT_PERCENTS}
    for name, metric in (("accuracy", accuracy), ("macro_f1", macro_f1)):
        curves[f"holdout_{name}"] = tuple(
            Point(percent / 100, metric(predicted, labels, weights), round(weights.sum()))
            for percent, weights in held.items()
        )
    return curves


JUDGE = Judge(
    reduce=reduce,
    judge=judge,
    titles={
        "accuracy": "accuracy",
        "macro_f1": "macro-F1",
        "ece": "ECE",
        "brier": "Brier",
        "coverage": "coverage",
        "set_size": "set size",
    },
    predictions=MetricTable(
        "Predictions",
        "Higher is better for accuracy and macro-F1; lower is better for the others. ECE is the "
        "mean gap between confidence and accuracy. NLL and Brier judge all the probabilities.",
        ("accuracy", "macro_f1", "ece", "nll", "brier"),
    ),
    sets=MetricTable(
        "Sets",
        "With `--coverage {coverage:g}`, each row gets a set of classes. Coverage is how often it "
        "holds the true one.",
        ("coverage", "set_size"),
    ),
    covers_with="sets",
    calibration_gives="better probabilities, sets and deferral",
    right_share="accuracy",
)
