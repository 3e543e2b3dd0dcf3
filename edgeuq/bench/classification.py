"""Judging a classifier: its labels, its probabilities, its measures and its decisions."""

from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.intervals import Resampled, bootstrap, calibration_error, share
from edgeuq.bench.judgement import Judgement
from edgeuq.bench.outcomes import Outcomes, PerRow
from edgeuq.bench.results import Estimate, LabelQuality, MeasureQuality, Point, Quality
from edgeuq.uncertainty import metrics, ranking
from edgeuq.uncertainty.scores import Scores

HOLDOUT_PERCENTS = (10, 20, 30, 40)
_CURVE_POINTS = 50


def reduce(scores: Scores, labels: Array) -> PerRow:
    probabilities = scores.probabilities
    columns = {
        "predicted": probabilities.argmax(axis=1),
        "confidence": scores.confidence,
        "nll": metrics.log_losses(probabilities, labels),
        "brier": metrics.brier_losses(probabilities, labels),
    }
    if hasattr(scores, "set"):
        columns["covered"] = scores.set[np.arange(len(labels)), labels]
        columns["set_size"] = scores.set.sum(axis=1)
    if hasattr(scores, "defer"):
        columns["accepted"] = ~scores.defer
    return columns


def judge(
    outcomes: Outcomes, labels: Array, names: Sequence[str], resample_holdout_f1: bool = False
) -> Judgement:
    """Intervals for the held-out macro-F1 take several times as long as all the others."""
    columns = outcomes.answers
    predicted, confidence = columns["predicted"], columns["confidence"]
    correct = predicted == labels
    means = [name for name in ("nll", "brier", "set_size") if name in columns]
    overall = bootstrap(
        lambda rows: (
            {"accuracy": correct[rows].mean()}
            | {"macro_f1": metrics.macro_f1(predicted[rows], labels[rows])}
            | {name: columns[name][rows].mean() for name in means}
        ),
        len(labels),
    )
    figures = {n: each.estimate() for n, each in overall.items()} | {"accuracy": share(correct)}
    for name, equal_mass in (("ece", False), ("ece_equal_mass", True)):
        bins = metrics.confidence_bins(confidence, equal_mass=equal_mass)
        figures[name] = calibration_error(bins, correct - confidence)

    resampled: dict[tuple[str, str | None], Resampled] = {
        (name, None): each for name, each in overall.items()
    }
    measures = {}
    for measure, uncertainty in outcomes.measures.items():
        found = _finding_errors(uncertainty, ~correct)
        if resample_holdout_f1:
            found |= _holdout_f1(uncertainty, predicted, labels)
        resampled |= {(metric, measure): each for metric, each in found.items()}
        measures[measure] = MeasureQuality(
            metrics={metric: each.estimate() for metric, each in found.items()},
            curves=_holding_out(uncertainty, predicted, labels),
        )
    counts, claimed, right = (each.tolist() for each in metrics.reliability(confidence, correct))
    quality = Quality(
        metrics=figures | _decisions(columns, correct),
        curves={"reliability": tuple(map(Point, claimed, right, counts))},
        measures=measures,
        labels={
            names[label]: LabelQuality(
                rows=int((chosen := labels == label).sum()),
                accuracy=float(correct[chosen].mean()),
                confidence=float(confidence[chosen].mean()),
            )
            for label in np.unique(labels)
        },
    )
    return Judgement(quality, resampled)


def _finding_errors(uncertainty: Array, wrong: Array) -> dict[str, Resampled]:
    levels = ranking.tie_levels(uncertainty)

    def statistics(rows: Array) -> dict[str, float]:
        tally = ranking.tally(levels[rows], wrong[rows])
        risks = tally.risks()
        return {"error_auroc": tally.auroc(), "aurc": risks.mean()} | {
            f"holdout_accuracy_{percent}": 1 - risks[ranking.rows_kept(len(rows), percent) - 1]
            for percent in HOLDOUT_PERCENTS
        }

    return bootstrap(statistics, len(wrong))


def _holdout_f1(uncertainty: Array, predicted: Array, labels: Array) -> dict[str, Resampled]:
    def statistics(rows: Array) -> dict[str, float]:
        ranked, answers, truth = uncertainty[rows], predicted[rows], labels[rows]
        return {
            f"holdout_macro_f1_{percent}": metrics.macro_f1(
                answers, truth, ranking.holdout_weights(ranked, percent)
            )
            for percent in HOLDOUT_PERCENTS
        }

    return bootstrap(statistics, len(labels))


def _holding_out(
    uncertainty: Array, predicted: Array, labels: Array
) -> dict[str, tuple[Point, ...]]:
    count = len(labels)
    risks = ranking.risk_coverage(uncertainty, predicted != labels).tolist()
    steps = sorted({-(-count * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    curves = {"risk_coverage": tuple(Point(kept / count, risks[kept - 1], kept) for kept in steps)}
    held = {percent: ranking.holdout_weights(uncertainty, percent) for percent in HOLDOUT_PERCENTS}
    for name, metric in (("accuracy", metrics.accuracy), ("macro_f1", metrics.macro_f1)):
        curves[f"holdout_{name}"] = tuple(
            Point(percent / 100, metric(predicted, labels, weights), round(weights.sum()))
            for percent, weights in held.items()
        )
    return curves


def _decisions(columns: PerRow, correct: Array) -> dict[str, Estimate]:
    figures = {}
    if "covered" in columns:
        figures["coverage"] = share(columns["covered"])
    if "accepted" in columns:
        figures["accepted"] = share(columns["accepted"])
        if columns["accepted"].any():
            figures["accepted_error"] = share(~correct[columns["accepted"]])
    return figures
