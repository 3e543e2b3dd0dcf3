"""Judging how well a measure and a deferral find the rows whose answer is wrong."""

from edgeuq.arrays import Array
from edgeuq.bench.quality.intervals import Resampled, bootstrap, share
from edgeuq.bench.quality.judgement import PerRow
from edgeuq.bench.results import Estimate, Point
from edgeuq.uncertainty import ranking

HOLDOUT_PERCENTS = (10, 20, 30, 40)
_CURVE_POINTS = 50


def finding_errors(uncertainty: Array, wrong: Array) -> dict[str, Resampled]:
    levels = ranking.tie_levels(uncertainty)

    def statistics(rows: Array) -> dict[str, float]:
        tally = ranking.tally(levels[rows], wrong[rows])
        risks = tally.risks()
        return {"error_auroc": tally.auroc(), "aurc": risks.mean()} | {
            f"holdout_accuracy_{percent}": 1 - risks[ranking.rows_kept(len(rows), percent) - 1]
            for percent in HOLDOUT_PERCENTS
        }

    return bootstrap(statistics, len(wrong))


def decision_figures(columns: PerRow, correct: Array) -> dict[str, Estimate]:
    figures = {}
    if "covered" in columns:
        figures["coverage"] = share(columns["covered"])
    if "accepted" in columns:
        figures |= deferral_figures(columns["accepted"], ~correct)
    return figures


def deferral_figures(accepted: Array, wrong: Array) -> dict[str, Estimate]:
    errors = {"accepted_error": share(wrong[accepted])} if accepted.any() else {}
    return {"accepted": share(accepted)} | errors


def risk_curve(uncertainty: Array, wrong: Array) -> tuple[Point, ...]:
    count, risks = len(wrong), ranking.risk_coverage(uncertainty, wrong).tolist()
    steps = sorted({-(-count * step // _CURVE_POINTS) for step in range(1, _CURVE_POINTS + 1)})
    return tuple(Point(kept / count, risks[kept - 1], kept) for kept in steps)
