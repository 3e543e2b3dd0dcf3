"""Fitting calibrators, and keeping the rows from which any threshold can be set."""

from edgeuq.calibration.calibrating import calibrate
from edgeuq.calibration.method import CalibratedMethod

__all__ = ["CalibratedMethod", "calibrate"]
