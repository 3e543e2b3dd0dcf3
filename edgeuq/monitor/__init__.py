"""Telling from a stream of results when the rows have stopped resembling the calibration rows."""

from edgeuq.monitor.monitor import Monitor
from edgeuq.monitor.page import report
from edgeuq.monitor.state import Alarm, StreamSummary

__all__ = ["Alarm", "Monitor", "StreamSummary", "report"]
