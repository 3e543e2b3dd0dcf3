"""Calibrating one method, from its draws on labelled rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws, Summary

MIN_ROWS_TO_TUNE = 40
_TUNING_VALUES = 2**23  # past this many, the first tuning rows stand for the rest


@dataclass(frozen=True, kw_only=True)
class CalibratedMethod:
    """What `calibrate` did. `before` and `after` are measured on the threshold rows."""

    method: str
    k: int  # how many samples a row has
    calibrator: str
    tuning_rows: int
    threshold_rows: int
    before: Mapping[str, float]
    after: Mapping[str, float]


def split_rows(count: int) -> tuple[Array, Array]:
    """The positions of the tuning rows and of the threshold rows: a fixed random half each."""
    share = 0.5 if count >= MIN_ROWS_TO_TUNE else 0
    thresholds, tuning = HoldOut("calibration", share).split(count)
    return tuning, thresholds


class MethodFit:
    """Takes every row's draws twice, in any pieces, and keeps only a few numbers of each row.

    First `gather` each piece, then `tune`, then `judge` each piece, and then `finish`.
    """

    def __init__(
        self,
        sampling: Sampling,
        head: Head,
        truth: Array,
        labels: tuple[str, ...],
        options: CalibrationOptions = CalibrationOptions(),  # noqa: B008
        novelty: Novelty | None = None,
    ) -> None:
        self._method, self._head, self._truth = sampling.method, head, truth
        self._labels, self._options, self._novelty = np.array(labels, np.str_), options, novelty
        self._task = TASK_OF_KIND[head.output.kind]
        self._tuning, self._thresholds = split_rows(len(truth))
        self._order = np.concatenate([self._tuning, self._thresholds])
        self._places = self._order.argsort()  # of each row, in that order
        self._samples = np.empty(0)
        self._calibrator: Array | None = None
        self._name, self._k = "none", 1
        self._stored_truth = self._task.stored_truth(truth)
        self._nonconformity = np.zeros(self._stored_truth.shape)
        self._columns: defaultdict[str, defaultdict[str, list[Array]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def gather(self, rows: slice, draws: Draws) -> None:
        samples = self._task.tuning_samples(self._summary(draws, None), len(self._tuning) or 1)
        if not rows.start:
            count = min(len(self._tuning), max(_TUNING_VALUES // samples[0].size, MIN_ROWS_TO_TUNE))
            self._samples = np.empty((count, *samples.shape[1:]), samples.dtype)
        places = self._places[rows]
        is_kept = places < len(self._samples)
        self._samples[places[is_kept]] = samples[is_kept]

    def tune(self) -> None:
        samples, self._samples = self._samples, np.empty(0)
        if len(samples):
            raw, truth = (
                self._summary(Draws(samples, samples[:, 0]), None),
                self._truth[self._tuning],
            )
            self._calibrator, self._name = self._task.tune(
                raw, truth[: len(samples)], self._options.calibrator
            )

    def judge(self, rows: slice, draws: Draws) -> None:
        summary, truth = self._summary(draws, self._calibrator), self._truth[rows]
        self._k, own = draws.samples.shape[1], self._head.measures()
        measures = {measure: getattr(summary, measure) for measure in own}
        if self._novelty is not None:
            measures |= self._novelty.fields(self._method, summary, own)
        scores = summary.nonconformity(truth, self._options.sets)
        # A piece's longest list of labels may be shorter than the file's.
        self._nonconformity[(rows, *map(slice, scores.shape[1:]))] = scores
        found = {
            "measures": measures,
            "rows": {"mistakes": summary.mistakes(truth)},
            "before": self._task.outcomes(summary.uncalibrated(), truth),
            "after": self._task.outcomes(summary, truth),
        }
        for group, columns in found.items():
            for name, values in columns.items():
                self._columns[group][name].append(values)

    def finish(self, novelty_file: str = "") -> tuple[Calibration, CalibratedMethod]:
        fit = Calibration(
            calibrator=np.empty(0) if self._calibrator is None else self._calibrator,
            sets=self._options.sets,
            per_class=self._options.per_class,
            nonconformity=self._nonconformity[self._thresholds],
            truth=self._stored_truth[self._thresholds],
            mistakes=self._joined("rows", self._order)["mistakes"],
            measures=self._joined("measures", self._order),
            novelty_file=novelty_file,
        )
        return fit, CalibratedMethod(
            method=self._method,
            k=self._k,
            calibrator=self._name,
            tuning_rows=len(self._tuning),
            threshold_rows=len(self._thresholds),
            before=self._task.figures(self._joined("before", self._thresholds)),
            after=self._task.figures(self._joined("after", self._thresholds)),
        )

    def _summary(self, draws: Draws, calibrator: Array | None) -> Summary:
        output = self._head.output
        return self._task.kinds[output.kind](draws, output, self._labels, calibrator)

    def _joined(self, group: str, rows: Array) -> dict[str, Array]:
        return {name: np.concatenate(pieces)[rows] for name, pieces in self._columns[group].items()}
