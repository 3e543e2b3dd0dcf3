"""Judging a method's events on recordings, beside those of its raw windows."""

from dataclasses import replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.results import Estimate, Point, Quality
from edgeuq.runtime.fitted_parts import read_smoothing
from edgeuq.runtime.plan import ScorePlan
from edgeuq.uncertainty import event_quality as events
from edgeuq.uncertainty.events import Smoothing

METRICS = ("events_missed", "false_alarms", "event_delay")
OF_WINDOWS = "raw_"  # before the name of a metric where nothing is smoothed
SPANS = ("true_events", "raw_events", "found_events")  # the curves of one recording
_MOST_SPANS = 300


def with_events(
    quality: Quality, plan: ScorePlan, moments: Array, predicted: Array, truth: Array
) -> Quality:
    manifest = plan.bundle.manifest
    given, truth = (events.marks_of(each, len(manifest.labels)) for each in (predicted, truth))
    commonest = -1 if manifest.task.lists_labels else int(truth.sum(axis=0).argmax())
    smoothing = read_smoothing(plan.bundle, plan.sampling) or Smoothing(background=commonest)
    rules = {OF_WINDOWS: replace(events.RAW, background=smoothing.background), "": smoothing}
    figures: dict[str, Estimate] = {}
    for prefix, rule in rules.items():
        found = events.event_figures(counts := events.count_events(moments, given, truth, rule))
        own = zip(METRICS, (found.missed, found.false_alarms, found.delay), strict=True)
        figures |= {prefix + name: Estimate(*each) for name, each in own if each}
    # A typical one, of those in which anything happened.
    losses = [events.Counts(*each).loss if each[0] else np.inf for each in counts]
    rows = events.by_recording(moments)[np.argsort(losses)[np.isfinite(losses).sum() // 2]]
    label = int(
        np.where(np.arange(truth.shape[1]) == smoothing.background, -1, truth[rows].sum(0)).argmax()
    )
    smoothed = events.found_events(moments[rows], given[rows, label], smoothing)
    spans = (
        events.runs_of(truth[rows, label]),
        events.runs_of(given[rows, label]),
        [each[1:] for each in smoothed],
    )
    times = (moments["at"][rows] - moments["at"][rows[0]]).tolist()
    hop = float(moments["hop"][rows[0]])
    curves = {
        name: tuple(Point(times[a], times[b] + hop, b + 1 - a) for a, b in own[:_MOST_SPANS])
        for name, own in zip(SPANS, spans, strict=True)
    }
    curves["recording"] = (Point(0, times[-1] + hop, len(rows)),)
    return replace(quality, metrics=quality.metrics | figures, curves=quality.curves | curves)
