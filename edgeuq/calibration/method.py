"""Calibrating one method, from its draws on labelled rows."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

MIN_ROWS_TO_TUNE = 40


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
    options: CalibrationOptions = CalibrationOptions(),  # noqa: B008
    *,
    novelty: Novelty | None = None,
    novelty_file: str = "",
) -> tuple[Calibration, CalibratedMethod]:
    tuning, thresholds = split_rows(len(truth))
    order = np.concatenate([tuning, thresholds])
    task = TASK_OF_KIND[head.output.kind]
    kind, names = task.kinds[head.output.kind], np.array(labels, np.str_)
    calibrator, name = None, "none"
    if len(tuning):
        raw = kind(draws.take(tuning), head.output, names)
        calibrator, name = task.tune(raw, truth[tuning], options.calibrator)

    summary = kind(draws, head.output, names, calibrator)
    measures = {measure: getattr(summary, measure) for measure in head.measures()}
    if novelty is not None:
        measures |= novelty.fields(sampling.method, summary, head.measures())
    fit = Calibration(
        calibrator=np.empty(0) if calibrator is None else calibrator,
        sets=options.sets,
        per_class=options.per_class,
        nonconformity=summary.nonconformity(truth, options.sets)[thresholds],
        truth=task.stored_truth(truth[thresholds]),
        mistakes=summary.mistakes(truth)[order],
        measures={measure: values[order] for measure, values in measures.items()},
        novelty_file=novelty_file,
    )

    unseen = draws.take(thresholds)
    before, after = (
        task.figures(kind(unseen, head.output, names, used), truth[thresholds])
        for used in (None, calibrator)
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
