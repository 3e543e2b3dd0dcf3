"""Calibrating one method, from its draws on labelled rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import catch_warnings
from edgeuq.bundle import Head
from edgeuq.calibration.choices import choose_novelty_share, is_clearly_lower, miscounts_labels
from edgeuq.errors import EdgeuqWarning
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.tasks.task import Labels, Task
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.evidence import MIN_ROWS_TO_TUNE, HoldOut
from edgeuq.uncertainty.exits import DISSENT, EXIT, ExitScales, fit_exit_scales
from edgeuq.uncertainty.limits import Chances, likeliest
from edgeuq.uncertainty.novelty import EVEN_MIX, Novelty, mixed
from edgeuq.uncertainty.reference import ProfileRows, Reference
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws, Summary

_TUNING_VALUES = 2**23  # past this many, the first tuning rows stand for the rest
_VALUES_AT_ONCE = 2**20


@dataclass(frozen=True, kw_only=True)
class CalibratedMethod:
    """What `calibrate` did. `before` and `after` are measured on the threshold rows."""

    method: str
    k: int  # how many samples a row has
    calibrator: str  # the one that was chosen, in words
    tuning_rows: int  # how many rows chose and fitted the calibrator
    threshold_rows: int  # how many others set the thresholds
    before: Mapping[str, float]  # each figure by its name, such as NLL, without the calibrator
    after: Mapping[str, float]  # the same figures with it
    nll_with_bias: float | None = None  # only where `auto` finds that biases would clearly help
    novelty_share: float | None = None  # novelty's share of `hybrid`, where this chose it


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
        full_depth: int = 0,
    ) -> None:
        """With `full_depth`, the draws are of early exit, and hold its views."""
        self._full_depth, self._routes = full_depth, np.zeros((2, len(truth)))
        self._exit_scales: ExitScales | None = None
        self._method, self._head, self._truth = sampling.method, head, truth
        self._labels, self._options, self._novelty = np.array(labels, np.str_), options, novelty
        self._task = TASK_OF_KIND[head.output.kind]
        self._tuning, self._thresholds = split_rows(len(truth))
        self._order = np.concatenate([self._tuning, self._thresholds])
        self._places = self._order.argsort()  # of each row, in that order
        self._samples = np.empty(0)
        self._calibrator: Array | None = None
        self._biases: Array | None = None  # the calibrator that `auto` may advise, but never takes
        self._has_labels = not self._task.why_not_defer
        self._name, self._k = "none", 1
        self._stored_truth = self._task.stored_truth(truth)
        self._nonconformity = np.zeros(self._stored_truth.shape)
        self.reference_rows = ReferenceRows(self._task, labels)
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
        if self._full_depth:
            self._routes[:, places] = draws.views[EXIT], draws.views[DISSENT]

    def tune(self) -> None:
        samples, self._samples = self._samples, np.empty(0)
        if len(samples):
            samples = self._on_one_scale(samples) if self._full_depth else samples
            raw, truth = (
                self._summary(Draws(samples, samples[:, 0]), None),
                self._truth[self._tuning],
            )
            self._calibrator, self._name = self._task.tune(
                raw, truth[: len(samples)], self._options.calibrator
            )
            if self._options.calibrator == "auto" and self._has_labels and self._miscounts(samples):
                with catch_warnings(action="ignore", category=EdgeuqWarning):
                    self._biases, _ = self._task.tune(raw, truth[: len(samples)], "bias")

    def _on_one_scale(self, samples: Array) -> Array:
        exits, dissents = self._routes[:, : len(samples)]
        views, logits = {EXIT: exits.astype(int), DISSENT: dissents}, samples.mean(axis=1)
        truth = self._truth[self._tuning[: len(samples)]]
        self._exit_scales = fit_exit_scales(logits, views[EXIT], dissents, truth, self._full_depth)
        return self._exit_scales.apply(Draws(samples, logits, views)).samples

    def _miscounts(self, samples: Array) -> bool:
        pieces = np.array_split(samples, min(1 + samples.size // _VALUES_AT_ONCE, len(samples)))
        summaries = (self._summary(Draws(each, each[:, 0]), self._calibrator) for each in pieces)
        truth = self._stored_truth[self._tuning[: len(samples)]]
        return miscounts_labels((each.probabilities for each in summaries), truth)

    def judge(self, rows: slice, draws: Draws) -> None:
        draws = self._exit_scales.apply(draws) if self._exit_scales else draws
        summary, truth = self._summary(draws, self._calibrator), self._truth[rows]
        self._k, own = draws.samples.shape[1], self._head.measures()
        measures = {measure: getattr(summary, measure) for measure in own}
        if self._novelty is not None:
            measures |= self._novelty.fields(self._method, summary, own, 0.0)  # `finish` mixes
        self.reference_rows.add(summary, self._head.sampler != "none", measures)
        scores = summary.nonconformity(truth, self._options.sets)
        # A piece's longest list of labels may be shorter than the file's.
        self._nonconformity[(rows, *map(slice, scores.shape[1:]))] = scores
        found = {
            "measures": measures,
            "rows": {"mistakes": summary.mistakes(truth)},
            "before": self._task.outcomes(summary.uncalibrated(), truth),
            "after": self._task.outcomes(summary, truth),
        }
        if self._has_labels:
            passed_over, true_labels = summary.passed_over, self._stored_truth[rows]
            of_truth = np.take_along_axis(passed_over, true_labels.reshape(len(truth), -1), axis=1)
            labels, of_labels = likeliest(passed_over)
            found["chances"] = {"of_truth": of_truth, "labels": labels, "of_labels": of_labels}
        if self._biases is not None:
            found["biases"] = self._task.outcomes(self._summary(draws, self._biases), truth)
        for group, columns in found.items():
            for name, values in columns.items():
                self._columns[group][name].append(values)

    def finish(self, novelty_file: str = "") -> tuple[Calibration, CalibratedMethod]:
        mistakes = self._joined("rows", self._order)["mistakes"]
        measures, share = self._joined("measures", self._order), None
        if "hybrid" in measures:
            doubt, novelty, tuning = measures["hybrid"], measures["novelty"], len(self._tuning)
            if self._has_labels:
                share = choose_novelty_share(doubt[:tuning], novelty[:tuning], mistakes[:tuning])
            measures["hybrid"] = mixed(doubt, novelty, EVEN_MIX if share is None else share)
        is_tuned, after = self._calibrator is not None, self._joined("after", self._thresholds)
        losses = self._joined("biases", self._thresholds).get("nll")
        biases_help = losses is not None and is_clearly_lower(losses, after["nll"])
        fit = Calibration(
            calibrator=np.empty(0) if self._calibrator is None else self._calibrator,
            sets=self._options.sets,
            per_class=self._options.per_class,
            nonconformity=self._nonconformity[self._thresholds],
            truth=self._stored_truth[self._thresholds],
            mistakes=mistakes,
            measures=measures,
            novelty_file=novelty_file,
            novelty_share=EVEN_MIX if share is None else share,
            raw_information=is_tuned and "mutual_information" in measures,
            biased=is_tuned and self._options.calibrator == "bias",
            exit_scales=self._exit_scales,
        )
        return fit, CalibratedMethod(
            method=self._method,
            k=self._k,
            calibrator=self._name,
            tuning_rows=len(self._tuning),
            threshold_rows=len(self._thresholds),
            before=self._task.figures(self._joined("before", self._thresholds)),
            after=self._task.figures(after),
            nll_with_bias=float(losses.mean()) if losses is not None and biases_help else None,
            novelty_share=share,
        )

    def chances(self, calibration_file: str) -> Chances | None:
        """What a limit on misses needs beside the calibration. None where there are no labels."""
        if not (columns := self._joined("chances", self._order)):
            return None
        columns["of_truth"] = columns["of_truth"][len(self._tuning) :]
        return Chances(calibration_file=calibration_file, **columns)

    def _summary(self, draws: Draws, calibrator: Array | None) -> Any:
        output = self._head.output
        return self._task.kinds[output.kind](draws, output, self._labels, calibrator, True)

    def _joined(self, group: str, rows: Array) -> dict[str, Array]:
        return {name: np.concatenate(pieces)[rows] for name, pieces in self._columns[group].items()}


class ReferenceRows:
    """It keeps the results both as calibrated and as raw, since `score` can give either."""

    def __init__(self, task: Task, labels: Labels) -> None:
        self._task, self._labels = task, labels
        self._calibrated, self._raw = (ProfileRows(self._task.marks) for _ in range(2))
        self._rows = 0

    def add(self, summary: Summary, sampled: bool, fitted: Mapping[str, Array]) -> None:
        """`fitted` may hold `novelty`, which no calibrator changes."""
        for rows, each in ((self._calibrated, summary), (self._raw, summary.uncalibrated())):
            own = ("prediction", *each.measures(each.output, sampled, each.calibrator is not None))
            wanted = {"prediction", *self._task.marks}
            fields = {name: getattr(each, name) for name in own if name in wanted}
            fields |= {"novelty": fitted["novelty"]} if "novelty" in fitted else {}
            rows.add(fields, self._task.answers(fields["prediction"], self._labels))
        self._rows += len(summary.draws.samples)

    def reference(self, calibration_file: str) -> Reference:
        return Reference(
            calibration_file=calibration_file,
            rows=self._rows,
            calibrated=self._calibrated.profile(),
            raw=self._raw.profile(),
        )
