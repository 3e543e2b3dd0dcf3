"""Following a deployed model: alarms from its results, and its promises by sampled labels."""

from edgeuq.monitor.monitor import Monitor
from edgeuq.monitor.page import report
from edgeuq.monitor.sampling import Sample, sample
from edgeuq.monitor.state import Alarm, Measured, StreamSummary

__all__ = ["Alarm", "Measured", "Monitor", "Sample", "StreamSummary", "report", "sample"]
