"""Judging a multi-label model: its lists, its probabilities, its measures and its decisions."""

from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.intervals import Resampled, bootstrap, share, within_noise
from edgeuq.bench.results import Estimate, LabelQuality, MeasureQuality, Point, Quality
from edgeuq.bench.tasks.judge import (
    Judge,
    Judgement,
    MetricTable,
    Outcomes,
    PerRow,
    decision_figures,
    finding_errors,
    risk_curve,
)
from edgeuq.tasks.multi_label.metrics import f1_scores, gaps_by_bin, recalls
from edgeuq.uncertainty.evidence import Groups, among
from edgeuq.uncertainty.metrics import reliability
from edgeuq.uncertainty.scores import Scores

_CURVE_COVERAGES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.925, 0.95, 0.975, 0.99)


def reduce(scores: Scores, truth: Array) -> PerRow:
    chances = scores.probabilities
    of_truth = np.where(truth, chances, 1 - chances)
    columns = {
        "predicted": scores.prediction,
        "probabilities": chances.astype(np.float32),
        # As far from 1 as float64 resolves, so that a mean stays finite.
        "nll": -np.log(np.maximum(of_truth, 2.0**-53)).sum(axis=1),
        "brier": np.square(1 - of_truth).sum(axis=1),
    }
    if hasattr(scores, "set"):
        columns |= {"set": scores.set, "set_size": scores.set.sum(axis=1)}
    if hasattr(scores, "defer"):
        columns["accepted"] = ~scores.defer
    return columns


def judge(outcomes: Outcomes, truth: Array, names: Sequence[str], thorough: bool) -> Judgement:
    columns, groups = outcomes.answers, outcomes.groups
    predicted, chances = columns["predicted"], columns["probabilities"].astype(np.float64)
    wrong = (predicted != truth).any(axis=1)
    wrong |= False if outcomes.unknown is None else outcomes.unknown
    hits, sizes = (predicted & truth).astype(np.float32), predicted.astype(np.float32) + truth
    means = [name for name in ("nll", "brier", "set_size") if name in columns]

    def statistics(rows: Array) -> dict[str, float]:
        times = np.bincount(rows, minlength=len(truth)).astype(np.float32)
        f1 = f1_scores(*(np.float64(1) * (times @ each) for each in (hits, sizes)))
        return f1 | {name: columns[name][rows].mean() for name in means}

    overall = bootstrap(statistics, len(truth), groups=groups)
    figures = {name: each.estimate() for name, each in overall.items()}
    figures |= {
        "exact_match": share(~wrong, groups),
        "ece": _calibration_error(chances, truth, groups),
    }
    if "set" in columns and truth.any():
        held = recalls(columns["set"], truth)
        mean = bootstrap(
            lambda rows: {"coverage": held[rows].mean()},
            len(held),
            groups=among(groups, np.flatnonzero(truth.any(axis=1))),
        )
        figures["coverage"] = mean["coverage"].estimate()
    resampled: dict[tuple[str, str | None], Resampled] = {
        (name, None): each for name, each in overall.items()
    }
    measures = {}
    for measure, uncertainty in outcomes.measures.items():
        found = finding_errors(uncertainty, wrong, groups)
        resampled |= {(metric, measure): each for metric, each in found.items()}
        measures[measure] = MeasureQuality(
            metrics={metric: each.estimate() for metric, each in found.items()},
            curves={"risk_coverage": risk_curve(uncertainty, wrong)},
        )
    counts, claimed, found_true = (e.tolist() for e in reliability(chances.ravel(), truth.ravel()))
    quality = Quality(
        metrics=figures | decision_figures(columns, ~wrong, groups),
        curves={
            "reliability": tuple(map(Point, claimed, found_true, counts)),
            "set_size": _set_sizes(chances, truth),
        },
        measures=measures,
        labels={
            name: LabelQuality(
                rows=int(has.sum()),
                accuracy=float(predicted[has, at].mean()),
                confidence=float(chances[has, at].mean()),
            )
            for at, (name, has) in enumerate(zip(names, truth.T, strict=True))
            if has.any()
        },
    )
    return Judgement(quality, resampled, wrong)


def _calibration_error(chances: Array, truth: Array, groups: Groups) -> Estimate:
    """A row's labels are not independent, so whole rows are resampled."""
    count, gaps = len(truth), gaps_by_bin(chances, truth) / len(truth)
    observed = gaps.sum(axis=0)

    def error(rows: Array) -> dict[str, float]:
        times = np.bincount(rows, minlength=count) * (count / len(rows))
        return {"error": np.abs(times @ gaps - observed).sum()}

    return within_noise(float(np.abs(observed).sum()), error, count, groups)


def _set_sizes(chances: Array, truth: Array) -> tuple[Point, ...]:
    """The mean size of the sets that hold each share of these rows' own labels."""
    counts = truth.sum(axis=1)
    if not counts.any():
        return ()
    of_true, rows = chances[truth], np.count_nonzero(counts)
    likeliest_first = np.argsort(-of_true)
    held = (1 / counts.repeat(counts))[likeliest_first].cumsum() / rows
    places = np.unique(np.searchsorted(held, _CURVE_COVERAGES))
    sets = (chances >= threshold for threshold in of_true[likeliest_first[places]])
    return tuple(
        Point(float(recalls(each, truth).mean()), float(each.sum(axis=1).mean()), int(rows))
        for each in sets
    )


JUDGE = Judge(
    reduce=reduce,
    judge=judge,
    titles={"exact_match": "exact", "micro_f1": "micro-F1"},
    predictions=MetricTable(
        "Predictions",
        "Higher is better for F1 and for the share of lists that are exactly right. Lower is "
        "better for ECE, which is over every label of every row, and for the others, which are "
        "sums over a row's labels.",
        ("micro_f1", "macro_f1", "exact_match", "ece", "nll", "brier"),
        on_page_only=("brier",),
    ),
    sets=MetricTable(
        "Sets",
        "With `--coverage {coverage:g}`, each row gets a set of labels. Coverage is the mean share "
        "of a row's true labels that its set holds.",
        ("coverage", "set_size"),
    ),
    covers_with="sets",
    calibration_gives="better probabilities, sets and deferral",
    right_share="exact_match",
    wrong_means="A row is wrong if any of its labels is.",
)
