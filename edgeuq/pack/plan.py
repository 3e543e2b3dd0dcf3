"""All that one way of scoring reads from the bundle's stored fits."""

import warnings
from dataclasses import dataclass

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle
from edgeuq.errors import EdgeuqWarning
from edgeuq.runtime import fits
from edgeuq.runtime.request import Request
from edgeuq.uncertainty.novelty import Novelty


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    request: Request  # it has checked the options, and is what the packed file must agree with
    calibrator: Array | None = None
    sets: tuple[Array | float, str, bool] | None = None  # limits, rule and keep_top
    defer_above: float | None = None
    novelty: Novelty | None = None

    @property
    def bundle(self) -> Bundle:
        return self.request.engine.bundle


def make_plan(
    request: Request, coverage: float | None, max_error: float | None, keep_top: bool
) -> Plan:
    bundle = request.engine.bundle
    novelty = fits.read_novelty(bundle)
    fit = fits.read_calibration(bundle, request.method.sampling) if request.calibrated else None
    if fit is None:
        return Plan(request=request, novelty=novelty)
    sets, defer_above = None, None
    if coverage is not None:
        with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):  # the request's own
            sets = fit.conformal_limits(coverage, len(bundle.manifest.labels)), fit.sets, keep_top
    if max_error is not None and request.measure is not None:
        defer_above = fit.deferral_threshold(request.measure, max_error)
    return Plan(
        request=request,
        calibrator=fit.calibrator if fit.calibrator.size else None,
        sets=sets,
        defer_above=defer_above,
        novelty=novelty,
    )
