"""The limit on errors that each measure can promise, and how the bench's rows fare under it."""

from contextlib import suppress
from dataclasses import dataclass, replace

from edgeuq.arrays import Array
from edgeuq.bench.quality.mistakes import deferral_figures
from edgeuq.bench.results import Estimate
from edgeuq.errors import OptionError
from edgeuq.runtime.fitted_parts import read_calibration
from edgeuq.runtime.plan import ScorePlan, make_rules
from edgeuq.uncertainty.deferral import ErrorTests


@dataclass(frozen=True)
class ErrorLimit:
    max_error: float
    uncertain_above: float

    def figures(self, uncertainty: Array, wrong: Array) -> dict[str, Estimate]:
        limit = Estimate(self.max_error, self.max_error, self.max_error)
        return {"max_error": limit} | deferral_figures(uncertainty <= self.uncertain_above, wrong)


def error_limits(plan: ScorePlan, asked: float) -> dict[str, ErrorLimit]:
    """By measure: the limit that was asked for, or else the nearest that `score` would accept.

    The calibration rows alone decide, so the bench's rows remain a fair test of it.
    """
    fit = read_calibration(plan.bundle, plan.sampling) if plan.calibrated else None
    if fit is None:
        return {}
    limits = {}
    for measure in (name for name in plan.measures if name in fit.measures):
        tests = ErrorTests(*fit.ranked(measure))
        level = asked if tests.threshold(asked) is not None else tests.least_error(asked)
        options = replace(plan.options, measure=measure, max_error=level)
        with suppress(OptionError):  # novelty was fitted again since, and its thresholds are void
            deferral = make_rules(plan.bundle, plan.sampling, options).deferral
            if level and deferral and deferral.uncertain_above is not None:
                limits[measure] = ErrorLimit(level, deferral.uncertain_above)
    return limits
