"""Calibrating one method, from its draws on labelled rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.calibration.curves import tune_curve
from edgeuq.calibration.noise import tune_noise
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.kinds import OUTPUT_KINDS, measures_of
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.regression import Regression
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

MIN_ROWS_TO_TUNE = 40

# By task: from the tuning rows' summary and truth, and a family, to a calibrator and its name.
_TUNERS: dict[str, Callable[[Any, Array, str], tuple[Array, str]]] = {
    "classification": lambda s, truth, family: tune_curve(s.draws.samples, truth, family),
    "regression": lambda s, truth, family: tune_noise(s, truth),
}


def _gaussian_nll(summary: Regression, targets: Array) -> float:
    if not summary.std.any():
        return math.nan
    return float(metrics.gaussian_log_losses(targets - summary.prediction, summary.std).mean())


# By task: the figures shown before and after, from a summary and the truth.
_FIGURES: dict[str, dict[str, Callable[[Any, Array], float]]] = {
    "classification": {
        "accuracy": lambda s, truth: metrics.accuracy(s.predicted_class, truth),
        "ECE": lambda s, truth: metrics.expected_calibration_error(s.probabilities, truth),
        "NLL": lambda s, truth: metrics.negative_log_likelihood(s.probabilities, truth),
        "Brier": lambda s, truth: metrics.brier_score(s.probabilities, truth),
    },
    "regression": {
        "RMSE": lambda s, truth: metrics.root_mean_squared_error(s.prediction, truth),
        "mean std": lambda s, truth: float(s.std.mean()),
        "NLL": _gaussian_nll,
    },
}


@dataclass(frozen=True, kw_only=True)
class CalibratedMethod:
    """What `calibrate` did. `before` and `after` are measured on the threshold rows."""

    method: str
    k: int  # how many samples a row has
    calibrator: str
    tuning_rows: int
    threshold_rows: int
    before: Mapping[str, float]
    after: Mapping[str, float]


def split_rows(count: int) -> tuple[Array, Array]:
    """The positions of the tuning rows and of the threshold rows: a fixed random half each."""
    share = 0.5 if count >= MIN_ROWS_TO_TUNE else 0
    thresholds, tuning = HoldOut("calibration", share).split(count)
    return tuning, thresholds


def calibrate_method(
    sampling: Sampling,
    head: Head,
    draws: Draws,
    truth: Array,
    labels: tuple[str, ...],
    *,
    family: str = "auto",
    sets: str = "lac",
    per_class: bool = False,
    novelty: Novelty | None = None,
    novelty_file: str = "",
) -> tuple[Calibration, CalibratedMethod]:
    tuning, thresholds = split_rows(len(truth))
    order = np.concatenate([tuning, thresholds])
    kind, names = OUTPUT_KINDS[head.output.kind], np.array(labels, np.str_)
    calibrator, name = None, "none"
    if len(tuning):
        raw = kind(draws.take(tuning), head.output, names)
        calibrator, name = _TUNERS[kind.task](raw, truth[tuning], family)

    summary = kind(draws, head.output, names, calibrator)
    measures = {measure: getattr(summary, measure) for measure in measures_of(head)}
    if novelty is not None:
        measures |= novelty.fields(sampling.method, summary, measures_of(head))
    fit = Calibration(
        calibrator=np.empty(0) if calibrator is None else calibrator,
        sets=sets,
        per_class=per_class,
        nonconformity=summary.nonconformity(truth, sets)[thresholds],
        truth=truth[thresholds] if labels else np.zeros(len(thresholds), np.int64),
        mistakes=summary.mistakes(truth)[order],
        measures={measure: values[order] for measure, values in measures.items()},
        novelty_file=novelty_file,
    )

    unseen = draws.take(thresholds)
    before, after = (
        {title: figure(judged, truth[thresholds]) for title, figure in _FIGURES[kind.task].items()}
        for judged in (kind(unseen, head.output, names, used) for used in (None, calibrator))
    )
    return fit, CalibratedMethod(
        method=sampling.method,
        k=draws.samples.shape[1],
        calibrator=name,
        tuning_rows=len(tuning),
        threshold_rows=len(thresholds),
        before=before,
        after=after,
    )
