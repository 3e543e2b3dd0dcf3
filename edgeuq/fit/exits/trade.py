"""What an agreement buys in speed, and what it costs in uncertainty, on the held-out rows."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import catch_warnings
from edgeuq.bundle import Manifest
from edgeuq.calibration.method import MethodFit
from edgeuq.errors import EdgeuqWarning, OptionError
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.exits import EXIT
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.ranking import auroc
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

MAX_ERROR = 0.05
_MEASURE = "least_confidence"
_HALVES = HoldOut("exits.trade", 0.5)


@dataclass(frozen=True, kw_only=True)
class Trade:
    """One choice of `agreement`. Its last three figures need labels on the held-out rows."""

    agreement: float | None  # None stands for the full model
    held_out_agreement: float = 1.0
    speed_up: float = 1.0  # of one row, on average
    p95_ratio: float = 1.0  # of one row's time, to that without exits
    error_auroc: float | None = None  # of the raw least confidence
    # These two are calibrated on each half of the rows, and judged on the other.
    ece: float | None = None
    accepted: float | None = None  # the share of the rows, at a `max_error` of 0.05


def with_uncertainty(trade: Trade, manifest: Manifest, draws: Draws, truth: Array | None) -> Trade:
    """Adds the last three figures, from the draws of `softmax`."""
    if truth is None or len(truth) < 2:
        return trade
    head, task, labels = manifest.heads["softmax"], manifest.task, np.array(manifest.labels)
    kind, depth = OUTPUT_KINDS[head.output.kind], manifest.full_depth * (EXIT in draws.views)
    raw = kind(draws, head.output, labels)
    finds_errors = auroc(getattr(raw, _MEASURE), raw.mistakes(truth))
    halves, outcomes, accepted = _HALVES.split(len(truth)), [], 0
    for own, other in (halves, halves[::-1]):
        fit = MethodFit(Sampling(), head, truth[own], manifest.labels, full_depth=depth)
        with catch_warnings(action="ignore", category=EdgeuqWarning):
            fit.gather(slice(0, len(own)), draws.take(own))
            fit.tune()
            fit.judge(slice(0, len(own)), draws.take(own))
        calibration, judged = fit.finish()[0], draws.take(other)
        if calibration.exit_scales:
            judged = calibration.exit_scales.apply(judged)
        calibrator = calibration.calibrator if calibration.calibrator.size else None
        summary = kind(judged, head.output, labels, calibrator)
        outcomes.append(task.outcomes(summary, truth[other]))
        with suppress(OptionError):  # where the limit cannot be shown, no row is accepted
            threshold = calibration.deferral_threshold(_MEASURE, MAX_ERROR)
            accepted += int(np.count_nonzero(getattr(summary, _MEASURE) <= threshold))
    joined = {name: np.concatenate([each[name] for each in outcomes]) for name in outcomes[0]}
    return replace(
        trade,
        error_auroc=None if math.isnan(finds_errors) else finds_errors,
        ece=task.figures(joined)["ECE"],
        accepted=accepted / len(truth),
    )
