"""From windows to events: a label that enough of the latest windows give, until a quiet stretch.

Time is counted in hops, so a gap counts as the windows that it would have held.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgeuq.arrays import Array


@dataclass(frozen=True, kw_only=True)
class Smoothing:
    """An event is raised by `votes` of the last `among` windows, and ends after `quiet` without."""

    votes: int = 2
    among: int = 3
    quiet: int = 3
    background: int = -1  # the class that is no event, if there is one

    def __post_init__(self) -> None:
        if not 1 <= self.votes <= self.among <= self.quiet <= 2**16:
            raise ValueError("its smoothing is impossible")


@dataclass
class Event:
    """Its windows are whatever the caller gave as `marks`."""

    first: Any
    raised: Any
    last: Any
    tick: float  # of the last
    votes: int
    sums: Array  # of its votes' weights
    is_open: bool = True


@dataclass
class Track:
    """One label in one recording."""

    smoothing: Smoothing
    _recent: deque[tuple[float, Any, Any]] = field(default_factory=deque)
    _open: Event | None = None

    def add(
        self, ticks: Array, votes: Array, marks: Sequence[Any], weights: Array
    ) -> Iterator[tuple[float, Event]]:
        """Each event as it is raised, and again as it ends, with the tick at which that is so."""
        rule, recent = self.smoothing, self._recent
        for at in np.flatnonzero(votes).tolist():
            tick = float(ticks[at])
            yield from self._closed_by(tick - 1)
            if event := self._open:
                event.last, event.tick, event.votes = marks[at], tick, event.votes + 1
                event.sums = event.sums + weights[at]
                continue
            recent.append((tick, marks[at], weights[at]))
            while tick - recent[0][0] >= rule.among:
                recent.popleft()
            if len(recent) >= rule.votes:
                sums = np.sum([each[2] for each in recent], axis=0)
                self._open = Event(recent[0][1], marks[at], marks[at], tick, len(recent), sums)
                recent.clear()
                yield tick, replace(self._open)
        yield from self._closed_by(float(ticks[-1])) if len(ticks) else ()

    def finish(self) -> Iterator[tuple[float, Event]]:
        self._recent.clear()
        return self._closed_by(np.inf)

    def _closed_by(self, tick: float) -> Iterator[tuple[float, Event]]:
        """All windows up to that tick have been seen."""
        if (event := self._open) and tick >= (due := event.tick + self.smoothing.quiet):
            self._open = None
            yield due, replace(event, is_open=False)


def ticks_of(moments: Array, earlier: tuple[float, float] | None = None) -> Array:
    """For one recording's windows. `earlier` is the time and the tick of the window before them.

    A clock that stands or goes back still moves one tick.
    """
    before, tick = earlier or (float(moments["at"][0]), -1.0)
    steps = np.diff(moments["at"], prepend=before) / moments["hop"]
    ticks: Array = tick + np.where(steps < 2, 1, np.rint(steps)).cumsum()
    return ticks
