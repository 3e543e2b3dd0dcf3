"""Fitting calibrators, and keeping the rows from which any threshold can be set."""

from edgeuq.calibration.method import CalibratedMethod
from edgeuq.calibration.pipeline import calibrate

__all__ = ["CalibratedMethod", "calibrate"]
