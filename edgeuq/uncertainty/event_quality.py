"""How well events tell of what truly happened, and the smoothing that tells it best."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.events import Smoothing, Track, ticks_of

_AMONG, _SHARES, _QUIETS = (1, 2, 4, 8, 16, 32), (0.5, 0.75, 1), (1, 2, 4, 8)
# In false alarms: a miss, an alarm that comes only as its event ends, and one that never stops.
_MISS, _LATEST, _ENDLESS = 3, 2, 3
_RESAMPLES, _TAIL = 2000, 0.025
RAW = Smoothing(votes=1, among=1, quiet=1)


class Counts(NamedTuple):
    """Of one recording. Times are in seconds, or in samples where it has no clock."""

    events: float = 0
    missed: float = 0
    false_alarms: float = 0  # raised outside every true event of their label
    repeats: float = 0  # raised within one that had its alarm
    delay: float = 0  # summed over those that were found
    lateness: float = 0  # the same, as shares of their lengths
    idle: float = 0  # the share of other windows that lie within an event, times the true events
    duration: float = 0

    @property
    def loss(self) -> float:
        alarms = self.false_alarms + self.repeats
        return _MISS * self.missed + alarms + _LATEST * self.lateness + _ENDLESS * self.idle


class Figure(NamedTuple):
    value: float
    low: float
    high: float


class EventFigures(NamedTuple):
    """With 95% intervals over recordings. Without a clock, a sample counts as a second."""

    events: int
    missed: Figure | None  # as a share; None without any true event
    false_alarms: Figure  # an hour
    delay: Figure | None  # the mean, in seconds; None where none was found
    repeats: int


def runs_of(flags: Array) -> list[tuple[int, int]]:
    """The first and the last place of each."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return list(zip(edges[::2].tolist(), (edges[1::2] - 1).tolist(), strict=True))


def marks_of(answers: Array, labels: int) -> Array:
    """Bool [rows, labels], from that or from each row's class."""
    return answers if answers.ndim > 1 else np.asarray(answers[:, None] == np.arange(labels))


def found_events(moments: Array, votes: Array, smoothing: Smoothing) -> list[tuple[int, int, int]]:
    """In one recording: the places of each one's first window, its raising, and its last."""
    track, places = Track(smoothing), range(len(votes))
    told = [*track.add(ticks_of(moments), votes, places, np.zeros(len(votes))), *track.finish()]
    return [(each.first, each.raised, each.last) for _, each in told if not each.is_open]


def by_recording(moments: Array) -> list[Array]:
    return np.split(np.arange(len(moments)), np.flatnonzero(np.diff(moments["recording"])) + 1)


def count_events(moments: Array, given: Array, truth: Array, smoothing: Smoothing) -> Array:
    """[recordings, `Counts`]. `given` and `truth` are bool [windows, labels]."""
    labels = [at for at in range(given.shape[1]) if at != smoothing.background]
    counts = []
    for rows in by_recording(moments):
        own = moments[rows]
        each = (
            c for at in labels for c in _of_label(own, given[rows, at], truth[rows, at], smoothing)
        )
        counts.append(np.sum([Counts(duration=own["hop"].sum()), *each], axis=0))
    return np.array(counts)


def _of_label(moments: Array, votes: Array, truth: Array, smoothing: Smoothing) -> Iterator[Counts]:
    found, true_events = found_events(moments, votes, smoothing), runs_of(truth)
    is_within = np.zeros(len(votes), bool)
    for _, raised, last in found:
        is_within[raised : last + 1] = True
    idle = float(is_within[~truth].mean()) * max(len(true_events), 1) if not truth.all() else 0
    yield Counts(false_alarms=sum(not truth[raised] for _, raised, _ in found), idle=idle)
    for first, last in true_events:
        if not (alarmed := is_within[first : last + 1]).any():
            yield Counts(events=1, missed=1)
            continue
        told = first + int(alarmed.argmax())
        yield Counts(
            events=1,
            repeats=sum(told < raised <= last for _, raised, _ in found),
            delay=max(float(moments["at"][told] - moments["at"][first]), 0),
            lateness=(told - first) / (last + 1 - first),
        )


def choose_smoothing(
    moments: Array, given: Array, truth: Array, background: int
) -> tuple[Smoothing, Array]:
    """With each recording's counts under the smoothing that the others would have chosen."""
    rules = dict.fromkeys(
        Smoothing(
            votes=int(np.ceil(share * among)),
            among=among,
            quiet=quiet * among,
            background=background,
        )
        for among, share, quiet in itertools.product(_AMONG, _SHARES, _QUIETS)
    )
    counts = np.array([count_events(moments, given, truth, each) for each in rules])
    losses = np.array([[Counts(*each).loss for each in own] for own in counts])
    best = int(losses.sum(axis=1).argmin())
    by_others = (losses.sum(axis=1, keepdims=True) - losses).argmin(axis=0)
    recordings = np.arange(counts.shape[1])
    return list(rules)[best], counts[by_others if len(recordings) > 1 else best, recordings]


def event_figures(counts: Array) -> EventFigures:
    """Recordings get random weights (Rubin 1981). For the upper ends there is one more, with a
    miss and a false alarm, so that a few faultless recordings do not pass for certainty."""
    total, count = Counts(*counts.sum(axis=0)), len(counts)
    weights = np.random.default_rng(0).exponential(size=(_RESAMPLES, count + 1))
    unlucky = Counts(events=1, missed=1, false_alarms=1, duration=total.duration / count)
    lucky = Counts(events=1, duration=total.duration / count)
    fewer, more = (Counts(*(weights @ np.vstack([counts, each])).T) for each in (lucky, unlucky))
    alone = Counts(*(weights[:, :-1] @ counts).T)

    def figure(value: float, lower: Any, upper: Any) -> Figure:
        low, high = float(np.quantile(lower, _TAIL)), float(np.quantile(upper, 1 - _TAIL))
        return Figure(float(value), min(low, float(value)), max(high, float(value)))

    missed = delay = None
    if total.events:
        missed = figure(*(each.missed / each.events for each in (total, fewer, more)))
    if total.events > total.missed:
        delay = figure(
            *(each.delay / (each.events - each.missed) for each in (total, alone, alone))
        )
    rates = (3600 * each.false_alarms / each.duration for each in (total, fewer, more))
    return EventFigures(int(total.events), missed, figure(*rates), delay, int(total.repeats))
