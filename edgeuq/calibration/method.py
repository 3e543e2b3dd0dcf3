"""Calibrating one method, from its draws on labelled rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.calibration.curves import tune_curve
from edgeuq.uncertainty import metrics
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.keyed import shuffled
from edgeuq.uncertainty.kinds import OUTPUT_KINDS, measures_of
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

MIN_ROWS_TO_TUNE = 40

# By output kind: from the tuning rows' samples and truth to a calibrator, and its name.
TUNERS: dict[str, Callable[[Array, Array], tuple[Array, str]]] = {"logits": tune_curve}

# By task: the figures shown before and after, from a summary and the truth.
_FIGURES: dict[str, dict[str, Callable[[Any, Array], float]]] = {
    "classification": {
        "accuracy": lambda s, truth: metrics.accuracy(s.predicted_class, truth),
        "ECE": lambda s, truth: metrics.expected_calibration_error(s.probabilities, truth),
        "NLL": lambda s, truth: metrics.negative_log_likelihood(s.probabilities, truth),
        "Brier": lambda s, truth: metrics.brier_score(s.probabilities, truth),
    }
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
    order = shuffled(count, "calibration")
    tuning = count // 2 if count >= MIN_ROWS_TO_TUNE else 0
    return order[:tuning], order[tuning:]


def calibrate_method(
    sampling: Sampling,
    head: Head,
    draws: Draws,
    truth: Array,
    labels: tuple[str, ...],
    *,
    sets: str = "lac",
    per_class: bool = False,
    novelty: Novelty | None = None,
    novelty_file: str = "",
) -> tuple[Calibration, CalibratedMethod]:
    tuning, thresholds = split_rows(len(truth))
    order = np.concatenate([tuning, thresholds])
    calibrator, name = None, "none"
    if len(tuning):
        calibrator, name = TUNERS[head.output.kind](draws.samples[tuning], truth[tuning])

    kind, names = OUTPUT_KINDS[head.output.kind], np.array(labels, np.str_)
    summary = kind(draws, head.output, names, calibrator)
    measures = {measure: getattr(summary, measure) for measure in measures_of(head)}
    if novelty is not None:
        measures |= novelty.fields(sampling.method, summary, measures_of(head))
    fit = Calibration(
        calibrator=np.empty(0) if calibrator is None else calibrator,
        sets=sets,
        per_class=per_class,
        nonconformity=summary.nonconformity(truth, sets)[thresholds],
        truth=truth[thresholds],
        mistakes=summary.mistakes(truth)[order],
        measures={measure: values[order] for measure, values in measures.items()},
        novelty_file=novelty_file,
    )

    unseen = Draws(draws.samples[thresholds], draws.noise_free[thresholds])
    before, after = (
        {title: figure(judged, fit.truth) for title, figure in _FIGURES[kind.task].items()}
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
