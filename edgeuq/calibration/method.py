"""Calibrating one method, from its draws on labelled rows."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.calibration.hybrid import choose_novelty_share
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.tasks.task import Labels, Task, is_near_chance, kinds_of
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions, Tuned
from edgeuq.uncertainty.event_quality import EventFigures, choose_smoothing, event_figures, marks_of
from edgeuq.uncertainty.events import Smoothing
from edgeuq.uncertainty.evidence import Groups, effective_rows
from edgeuq.uncertainty.exits import DISSENT, EXIT, ExitScales, fit_exit_scales
from edgeuq.uncertainty.groups import Grouping, find_groups, folds_of
from edgeuq.uncertainty.keyed import shuffled
from edgeuq.uncertainty.limits import Chances, likeliest
from edgeuq.uncertainty.novelty import EVEN_MIX, Novelty, mixed
from edgeuq.uncertainty.reference import ProfileRows, Reference
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import PREDICTED, Draws, Summary

_TUNING_VALUES = 2**23  # past this many, a random part of the rows stands for the rest
MIN_ROWS_TO_TUNE = 40
_MIN_ROWS_TO_SCALE = 5  # several targets, which would otherwise share one width
_NO_BETTER = 0.95  # an RMSE of this share of the targets' spread is that of guessing

Columns = dict[str, dict[str, Array]]  # by topic and by name, with the rows first


@dataclass(frozen=True, kw_only=True)
class CalibratedMethod:
    """What `calibrate` did."""

    method: str
    k: int  # how many samples a row has
    calibrator: str  # the one that was chosen, in words
    tuning_rows: int  # how many rows chose and fitted the calibrator: all, unless they are too few
    threshold_rows: int  # how many set the thresholds: all
    groups: int  # how many groups those form, where a row that stands alone is one
    grouped_by: str  # `column`, `copies` or `neighbours`; empty if every row stands alone
    effective_rows: int  # how many independent rows they are worth
    before: Mapping[str, float]  # each figure by its name, such as NLL, without the calibrator
    after: Mapping[str, float]  # the same figures with it
    nll_with_bias: float | None = None  # only where `auto` found that biases are needed
    novelty_share: float | None = None  # novelty's share of `hybrid`, where this chose it
    smoothing: Smoothing | None = None  # of events, where the rows were recordings
    events: EventFigures | None = None  # each recording under the smoothing that the others chose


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
        full_depth: int = 0,
        *,
        groups: Groups = None,
        copies: Groups = None,
        unknown: Array | None = None,
        moments: Array | None = None,
    ) -> None:
        """With `full_depth`, the draws are of early exit, and hold its views.

        `groups` are those that the user named. `unknown` marks rows with a label that the model
        lacks.
        """
        count = len(truth)
        self._full_depth, self._routes = full_depth, np.zeros((2, count))
        self._exit_scales: ExitScales | None = None
        self._method, self._head, self._truth = sampling.method, head, truth
        self._labels, self._options = np.array(labels, np.str_), options
        self._task = TASK_OF_KIND[head.output.kind]
        self._has_labels = not self._task.why_not_defer
        has_targets = bool(labels) and not self._has_labels
        self._tunes = count >= (_MIN_ROWS_TO_SCALE if has_targets else MIN_ROWS_TO_TUNE)
        self._keeps_prediction = self._has_labels and options.calibrator != "bias"
        self._stored_truth = self._task.stored_truth(truth)
        self._unknown = np.zeros(count, bool) if unknown is None else unknown
        self._moments = moments if self._has_labels else None
        self._named, self._copies, self._grouping = groups, copies, Grouping()
        self._order = shuffled(count, "calibration")
        self._places = self._order.argsort()  # of each row, in that order
        self._samples, self._k = np.empty(0), 1
        self._misfit, self._cut = np.zeros(count), np.zeros(count, bool)
        self._tuned = Tuned(None, "none")
        self._folds = np.zeros(count, int)
        self._without_fold: dict[int, Array] = {}  # the calibrator, as the other folds give it
        self._own: Columns = defaultdict(dict)
        self._out_of_fold: Columns = defaultdict(dict)
        self._reference_rows = ReferenceRows(self._task, labels)

    def gather(self, rows: slice, draws: Draws) -> None:
        raw, count = self._summary(draws, None), len(self._truth)
        samples = self._task.tuning_samples(raw, count)
        if not rows.start:
            kept = min(count, max(_TUNING_VALUES // samples[0].size, MIN_ROWS_TO_TUNE))
            self._samples = np.empty((kept, *samples.shape[1:]), samples.dtype)
        places = self._places[rows]
        is_kept = places < len(self._samples)
        self._samples[places[is_kept]] = samples[is_kept]
        self._misfit[rows] = self._task.misfit(raw, self._truth[rows])
        self._cut[rows][list(draws.cut)] = True
        if self._full_depth:
            self._routes[:, places] = draws.views[EXIT], draws.views[DISSENT]

    def tune(self) -> None:
        samples, self._samples = self._samples, np.empty(0)
        kinds = kinds_of(self._task, self._truth)
        self._grouping = find_groups(self._named, self._copies, kinds, self._misfit)
        if not self._tunes:
            return
        groups, kept = self._grouping.groups, self._order[: len(samples)]
        groups = np.arange(len(self._truth)) if groups is None else groups
        samples = self._on_one_scale(samples) if self._full_depth else samples
        raw, family = self._summary(Draws(samples, samples[:, 0]), None), self._options.calibrator
        tuned = self._task.tune(raw, self._truth[kept], family, groups[kept])
        if tuned.refit:
            self._folds = folds_of(groups[self._order])[self._places]
            folds = np.unique(self._folds).tolist()
            self._without_fold = {each: tuned.refit(self._folds[kept] != each) for each in folds}
        self._tuned = tuned._replace(refit=None)  # which holds the samples

    def _on_one_scale(self, samples: Array) -> Array:
        exits, dissents = self._routes[:, : len(samples)]
        views, logits = {EXIT: exits.astype(int), DISSENT: dissents}, samples.mean(axis=1)
        truth = self._truth[self._order[: len(samples)]]
        at = truth >= 0
        known = logits[at], views[EXIT][at], dissents[at], truth[at]
        self._exit_scales = fit_exit_scales(*known, self._full_depth)
        return self._exit_scales.apply(Draws(samples, logits, views)).samples

    def judge(self, rows: slice, draws: Draws, novelty: Novelty | None = None) -> None:
        places, self._k = np.arange(len(self._truth))[rows], draws.samples.shape[1]
        summary, truth = self.calibrated(draws), self._truth[rows]
        found, own = self._outcomes(summary, truth), self._head.measures()
        if novelty is not None:
            found["measures"] |= novelty.fields(self._method, summary, own, 0.0)  # `finish` mixes
        self._reference_rows.add(summary, self._head.sampler != "none", found["measures"])
        found["before"] = self._task.outcomes(summary.uncalibrated(), truth)
        if self._has_labels:
            labels, of_labels = likeliest(summary.passed_over)
            found["chances"] = {"labels": labels, "of_labels": of_labels}
            if self._moments is not None:
                found["events"] = {"given": summary.passed_over == PREDICTED}
        else:
            found["intervals"] = {"spans": summary.spans}
        self._keep(self._own, places, found)
        for fold, calibrator in self._without_fold.items():
            if len(at := np.flatnonzero(self._folds[rows] == fold)):
                unseen = self._summary(self._scaled(draws.take(at)), calibrator)
                self._keep(self._out_of_fold, places[at], self._outcomes(unseen, truth[at]))

    def calibrated(self, draws: Draws) -> Any:
        """The summary of any rows, as the tuned calibration gives it."""
        return self._summary(self._scaled(draws), self._tuned.calibrator)

    def _outcomes(self, summary: Summary, truth: Array) -> Columns:
        tests = {"nonconformity": summary.nonconformity(truth, self._options.sets)}
        if self._has_labels:
            true_labels = self._task.stored_truth(truth).reshape(len(truth), -1)
            tests["of_truth"] = np.take_along_axis(summary.passed_over, true_labels, axis=1)
        measures = {name: getattr(summary, name) for name in self._head.measures()}
        return {
            "measures": {name: each for name, each in measures.items() if each.ndim == 1},
            "tests": tests,
            "rows": {"mistakes": summary.mistakes(truth)},
            "after": self._task.outcomes(summary, truth),
        }

    def _keep(self, kept: Columns, places: Array, found: Columns) -> None:
        for topic, columns in found.items():
            for name, values in columns.items():
                shape = values.shape[1:]
                # A piece's longest list of labels may be shorter than the file's.
                widest = (topic == "tests" and self._stored_truth.shape[1:]) or shape
                if name not in kept[topic]:
                    kept[topic][name] = np.zeros((len(self._truth), *widest), values.dtype)
                index: Any = places, *map(slice, shape)
                kept[topic][name][index] = values

    def _fair(self, topic: str) -> dict[str, Array]:
        """Out of fold where the calibrator could flatter its rows. A block of ties stays one."""
        own, unseen = self._own[topic], self._out_of_fold[topic]
        return own | {
            name: np.where(_are_tied(own[name], self._folds), own[name], values)
            for name, values in unseen.items()
        }

    def finish(self, novelty_file: str = "") -> tuple[Calibration, CalibratedMethod]:
        tuned, groups, count = self._tuned, self._grouping.groups, len(self._truth)
        mistakes = (self._out_of_fold["rows"] or self._own["rows"])["mistakes"] | self._unknown
        measures, share = self._fair("measures"), None
        if "hybrid" in measures:
            doubt, novelty = measures["hybrid"], measures["novelty"]
            share = choose_novelty_share(doubt, novelty, mistakes) if self._has_labels else None
            measures["hybrid"] = mixed(doubt, novelty, EVEN_MIX if share is None else share)
        before = self._task.figures(self._own["before"], labels := self._labels.tolist())
        after = self._task.figures(self._out_of_fold["after"] or self._own["after"], labels)
        fit = Calibration(
            calibrator=np.empty(0) if tuned.calibrator is None else tuned.calibrator,
            sets=self._options.sets,
            per_class=self._options.per_class,
            nonconformity=self._fair("tests")["nonconformity"],
            truth=self._stored_truth,
            mistakes=mistakes,
            measures=measures,
            novelty_file=novelty_file,
            novelty_share=EVEN_MIX if share is None else share,
            raw_information=tuned.calibrator is not None and "mutual_information" in measures,
            biased=tuned.biased,
            keeps_prediction=self._keeps_prediction,
            exit_scales=self._exit_scales,
            groups=groups,
            cut=self._cut,
            spans=self._own["intervals"].get("spans"),
            near_chance=self._is_near_chance(next(iter(before.values()))),
        )
        worth = effective_rows(mistakes if self._has_labels else self._misfit, groups)
        return fit, CalibratedMethod(
            method=self._method,
            k=self._k,
            calibrator=tuned.name,
            tuning_rows=count if self._tunes else 0,
            threshold_rows=count,
            groups=count if groups is None else len(np.unique(groups)),
            grouped_by=self._grouping.by,
            effective_rows=round(worth),
            before=before,
            after=after,
            nll_with_bias=after["NLL"] if tuned.biased and self._keeps_prediction else None,
            novelty_share=share,
            **self._events(),
        )

    def _events(self) -> dict[str, Any]:
        if self._moments is None:
            return {}
        truth = marks_of(self._truth, len(self._labels))
        background = -1 if self._task.lists_labels else int(truth.sum(axis=0).argmax())
        smoothing, counts = choose_smoothing(
            self._moments, self._own["events"]["given"], truth, background
        )
        return {"smoothing": smoothing, "events": event_figures(counts)}

    def reference(self, calibration_file: str) -> Reference:
        return self._reference_rows.reference(calibration_file, self._grouping.groups)

    def chances(self, calibration_file: str) -> Chances | None:
        """What a limit on misses needs beside the calibration. None where there are no labels."""
        if not self._has_labels:
            return None
        of_truth = self._fair("tests")["of_truth"]
        return Chances(calibration_file=calibration_file, of_truth=of_truth, **self._own["chances"])

    def _is_near_chance(self, figure: float) -> bool:
        if self._has_labels:
            return is_near_chance(figure, self._labels.tolist())
        return bool(figure > _NO_BETTER * np.ravel(self._truth.std(axis=0))[0])

    def _scaled(self, draws: Draws) -> Draws:
        return self._exit_scales.apply(draws) if self._exit_scales else draws

    def _summary(self, draws: Draws, calibrator: Array | None) -> Any:
        output, kind = self._head.output, self._task.kinds[self._head.output.kind]
        return kind(draws, output, self._labels, calibrator, True, self._keeps_prediction)


def _are_tied(values: Array, folds: Array) -> Array:
    """With rows of several other folds, which neither copies nor chance give."""
    rounded = values.astype(np.float32)
    blocks = np.unique(rounded, return_inverse=True)[1].reshape(len(values), -1)
    seen = np.zeros((blocks.max() + 1, folds.max() + 1), bool)
    seen[blocks, folds[:, None]] = True
    is_shared = (seen.sum(axis=1) > 2)[blocks].reshape(values.shape)
    return np.asarray(is_shared & (values != PREDICTED) & (rounded != 1))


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

    def reference(self, calibration_file: str, groups: Groups) -> Reference:
        return Reference(
            calibration_file=calibration_file,
            rows=self._rows,
            calibrated=self._calibrated.profile(),
            raw=self._raw.profile(),
            independent_share=self._calibrated.independent_share(groups),
        )
