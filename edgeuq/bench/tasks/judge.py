"""What a task makes of a plan's outcomes, and the figures that tasks with labels share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from edgeuq.arrays import Array
from edgeuq.bench.intervals import Resampled, bootstrap, share
from edgeuq.bench.results import Estimate, Point, Quality
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.evidence import Groups, among
from edgeuq.uncertainty.scores import Scores

PerRow = dict[str, Array]  # each [rows]
Reduce = Callable[[Scores, Array], PerRow]  # from scores and the truth

HOLDOUT_PERCENTS = (10, 20, 30, 40)
_CURVE_POINTS = 50


@dataclass(frozen=True)
class Outcomes:
    """How one plan fared on each row."""

    measures: PerRow
    answers: PerRow  # the task's own columns; none without labels
    groups: Groups = None
    unknown: Array | None = None  # [rows], bool: with a label that the model lacks


@dataclass(frozen=True)
class Judgement:
    quality: Quality
    # For paired tests: by metric, and by measure where the metric judges one.
    resampled: dict[tuple[str, str | None], Resampled] = field(default_factory=dict)
    wrong: Array | None = None  # [rows], where an answer is either right or wrong


@dataclass(frozen=True)
class MetricTable:
    title: str
    note: str  # may name {coverage}
    metrics: tuple[str, ...]
    on_page_only: tuple[str, ...] = ()  # those for which a terminal has no room


@dataclass(frozen=True, kw_only=True)
class Judge:
    """What the bench needs of a task."""

    reduce: Reduce
    # With the truth, the labels, and whether to add the intervals that take long.
    judge: Callable[[Outcomes, Array, Sequence[str], bool], Judgement]
    titles: Mapping[str, str]  # of its metrics
    predictions: MetricTable
    intervals: MetricTable | None = None  # shown beside the predictions
    sets: MetricTable | None = None  # shown beside the deferral
    covers_with: str  # what a coverage gives
    calibration_gives: str
    right_share: str = ""  # the metric that counts right answers, where one can be wrong
    wrong_means: str = ""  # a sentence, where that is not plain


def finding_errors(uncertainty: Array, wrong: Array, groups: Groups = None) -> dict[str, Resampled]:
    levels = metrics.tie_levels(uncertainty)

    def statistics(rows: Array) -> dict[str, float]:
        tally = metrics.tally(levels[rows], wrong[rows])
        risks = tally.risks()
        return {"error_auroc": tally.auroc(), "aurc": risks.mean()} | {
            f"holdout_accuracy_{percent}": 1 - risks[metrics.rows_kept(len(rows), percent) - 1]
            for percent in HOLDOUT_PERCENTS
        }

    return bootstrap(statistics, len(wrong), groups=groups)


def decision_figures(columns: PerRow, correct: Array, groups: Groups) -> dict[str, Estimate]:
    figures = {}
    if "covered" in columns:
        figures["coverage"] = share(columns["covered"], groups)
    if "accepted" in columns:
        figures |= deferral_figures(columns["accepted"], ~correct, groups)
    return figures


def deferral_figures(accepted: Array, wrong: Array, groups: Groups) -> dict[str, Estimate]:
    errors = (
        {"accepted_error": share(wrong[accepted], among(groups, accepted))}
        if accepted.any()
        else {}
    )
    return {"accepted": share(accepted, groups)} | errors


def risk_curve(uncertainty: Array, wrong: Array) -> tuple[Point, ...]:
    count, risks = len(wrong), metrics.risk_coverage(uncertainty, wrong).tolist()
    steps = sorted({-(-count * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    return tuple(Point(kept / count, risks[kept - 1], kept) for kept in steps)
