"""Scored windows as events, in rows that any writer of results takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from edgeuq.errors import OptionError
from edgeuq.runtime.fitted_parts import read_smoothing
from edgeuq.runtime.rules import ResultRules
from edgeuq.runtime.stream import Scored
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.uncertainty.event_quality import by_recording
from edgeuq.uncertainty.events import Event, Smoothing, Track, ticks_of


class _Told(NamedTuple):
    tick: float
    track: int
    event: Event


class EventFinder:
    """Events come in the order in which they end. With `announces`, each also comes as it is
    raised, without an `end`."""

    def __init__(self, rules: ResultRules, announces: bool) -> None:
        manifest = rules.bundle.manifest
        if manifest.task.why_not_defer:
            raise OptionError(
                f"This model {manifest.task.does}, and an event is a label. Leave out "
                f"{option('--events')}."
            )
        self._manifest, self._announces, self._defers = manifest, announces, bool(rules.deferral)
        smoothing = read_smoothing(rules.bundle, rules.sampling) or Smoothing()
        labels = [at for at in range(len(manifest.labels)) if at != smoothing.background]
        # The last place is that of deferred windows.
        self._tracks = {at: Track(smoothing) for at in (*labels, len(manifest.labels))}
        self._recording, self._count = -1, 0
        self._latest: tuple[float, float] | None = None
        self._names: list[str] = []  # of the cells that a window has

    def add(self, part: Scored) -> Scored:
        chunk, fields = part.chunk, part.fields
        if (moments := chunk.moments) is None:
            raise OptionError(
                f"{option('--events')} joins the windows of a recording, and these rows are none. "
                f"Add {option('--hop')}, or leave it out."
            )
        self._names = list(chunk.kept)
        places = np.flatnonzero(chunk.is_good)
        marks = [{name: cells[at] for name, cells in chunk.kept.items()} for at in places.tolist()]
        defer = fields.get("defer", np.zeros(len(chunk), bool))
        labels, chances = self._manifest.labels, fields["probabilities"]
        given = self._manifest.task.answers(fields["prediction"], labels)[:, : len(labels)]
        votes, chances = np.column_stack([given, defer]), np.column_stack([chances, chances.max(1)])
        found: list[_Told] = []
        for rows in filter(len, by_recording(moments)):
            if (recording := int(moments["recording"][rows[0]])) != self._recording:
                found += self._finished()
                self._recording, self._latest = recording, None
            ticks = ticks_of(moments[rows], self._latest)
            self._latest, own = (moments["at"][rows[-1]], ticks[-1]), marks[rows[0] :]
            found += _in_order(
                _Told(tick, at, event)
                for at, track in self._tracks.items()
                for tick, event in track.add(
                    ticks, votes[rows, at], own, np.column_stack([chances[rows, at], defer[rows]])
                )
            )
        return self._as_rows(found, part.truncated)

    def finish(self) -> Scored:
        return self._as_rows(self._finished(), 0)

    def _finished(self) -> list[_Told]:
        tracks = self._tracks.items()
        return _in_order(_Told(tick, at, each) for at, own in tracks for tick, each in own.finish())

    def _as_rows(self, found: list[_Told], truncated: int) -> Scored:
        found = [each for each in found if self._announces or not each.event.is_open]
        events, labels = [each.event for each in found], (*self._manifest.labels, None)
        others = [name for name in self._names if name not in ("start", "end")]
        kept: dict[str, list[Any]] = {
            f"input_{n}" if n in ("label", "raised") else n: [e.first[n] for e in events]
            for n in others
        }
        kept |= {
            "label": [labels[each.track] for each in found],
            "start": [each.first["start"] for each in events],
            "raised": [each.raised["end"] for each in events],
            "end": [None if each.is_open else each.last["end"] for each in events],
        }
        means = np.reshape([each.sums / each.votes for each in events], (len(events), 2))
        fields = {"confidence": means[:, 0]} | (
            {"defer": means[:, 1] > 0.5} if self._defers else {}
        )
        self._count += len(events)
        numbers = np.arange(self._count - len(events), self._count) + 1
        return Scored(Rows(numbers, numbers, kept=kept), fields, truncated)


def _in_order(told: Iterable[_Told]) -> list[_Told]:
    return sorted(told, key=lambda each: each[:2])
