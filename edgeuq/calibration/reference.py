"""Gathering a monitor's reference from the rows that calibrate one method."""

from collections.abc import Mapping

from edgeuq.arrays import Array
from edgeuq.tasks.task import Labels, Task
from edgeuq.tasks.watching import watch_of
from edgeuq.uncertainty.reference import ProfileRows, Reference
from edgeuq.uncertainty.summary import Summary


class ReferenceRows:
    """It keeps the results both as calibrated and as raw, since `score` can give either."""

    def __init__(self, task: Task, labels: Labels) -> None:
        self._watch, self._labels = watch_of(task), labels
        self._calibrated, self._raw = (ProfileRows(self._watch.marks) for _ in range(2))
        self._rows = 0

    def add(self, summary: Summary, sampled: bool, fitted: Mapping[str, Array]) -> None:
        """`fitted` may hold `novelty`, which no calibrator changes."""
        for rows, each in ((self._calibrated, summary), (self._raw, summary.uncalibrated())):
            own = ("prediction", *each.measures(each.output, sampled, each.calibrator is not None))
            wanted = {"prediction", *self._watch.marks}
            fields = {name: getattr(each, name) for name in own if name in wanted}
            fields |= {"novelty": fitted["novelty"]} if "novelty" in fitted else {}
            rows.add(fields, self._watch.answers(fields["prediction"], self._labels))
        self._rows += len(summary.draws.samples)

    def reference(self, calibration_file: str) -> Reference:
        return Reference(
            calibration_file=calibration_file,
            rows=self._rows,
            calibrated=self._calibrated.profile(),
            raw=self._raw.profile(),
        )
