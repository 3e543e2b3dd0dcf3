"""Telling from a stream of results when the rows have stopped resembling the calibration rows."""

from edgeuq.monitor.following import Monitor
from edgeuq.monitor.page import report
from edgeuq.monitor.stored import Alarm, StreamSummary

__all__ = ["Alarm", "Monitor", "StreamSummary", "report"]
