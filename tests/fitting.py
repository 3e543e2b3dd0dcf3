"""Calibrating draws that a test has made up."""

from edgeuq.calibration.method import MethodFit
from edgeuq.uncertainty.calibration import CalibrationOptions
from edgeuq.uncertainty.samplers import Sampling


def calibrate_draws(head, draws, truth, labels, **options):
    return fitted(head, draws, truth, labels, **options).finish()


def fitted(head, draws, truth, labels, tunes=True, **options):
    fit, rows = (
        MethodFit(Sampling(), head, truth, labels, CalibrationOptions(**options)),
        slice(0, None),
    )
    fit.gather(rows, draws)
    if tunes:
        fit.tune()
    fit.judge(rows, draws)
    return fit
