"""Sliding a model's window over a recording whose samples come in pieces of any size."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from edgeuq.arrays import Array

_GAP_STEPS = 5  # a step in time of more than so many usual ones is a gap
_VALUES_AT_ONCE, _WINDOWS_AT_ONCE = 2**21, 4096
# Where a window ends: `at` and `hop` are in seconds if it `is_timed`, and else in samples.
MOMENT = np.dtype([("recording", "i8"), ("at", "f8"), ("hop", "f8"), ("is_timed", "?")])


@dataclass(frozen=True)
class Window:
    """What a model takes of a recording."""

    length: int  # in samples
    width: int = 1  # how many channels a sample has
    channels: tuple[str, ...] = ()  # their names, if the bundle has them
    is_time_first: bool = True
    rate: int | None = None  # for sound, whose hop is in seconds


class Samples(NamedTuple):
    """Consecutive ones. All but `values` may be left out."""

    values: Array  # [samples, channels], with NaN in a bad one
    seconds: Array | None = None  # NaN in a bad one
    cells: Mapping[str, Sequence[Any]] = {}  # whatever else is known of each


class Windows(NamedTuple):
    values: Array  # [windows, samples, channels]
    ends: Array  # the number of each one's last sample, from 1
    seconds: Array | None  # the time of that sample
    first: Mapping[str, list[Any]]  # the cells of each one's first sample
    last: Mapping[str, list[Any]]


@dataclass
class LeftOut:
    bad_samples: int = 0
    gaps: int = 0
    short: int = 0  # good samples, in stretches that are shorter than a window


class Slider:
    """For one recording. It holds less than one window between calls.

    The first window starts at the first sample, and again after every gap or bad sample. The usual
    step is the median of the first window's, so that a pipe and a file give the same.
    """

    def __init__(self, length: int, hop: int, left_out: LeftOut) -> None:
        self._length, self._hop, self._left_out = length, hop, left_out
        self._held: Samples | None = None
        self._count = self._judged = 0  # the samples so far, and those of them that were placed
        self._run = 0  # the good samples since the last break
        self._latest = np.nan  # the time of the last good sample
        self.step: float | None = None

    def add(self, new: Samples) -> Iterator[Windows]:
        """The windows that end among these samples."""
        self._count += len(new.values)
        both = _joined(self._held, new)
        if self._count < self._length or not len(new.values):
            self._held = both
            return
        fresh, kept = self._count - self._judged, slice(len(both.values) - self._length + 1, None)
        self._judged, self._held = self._count, part_of(both, kept)
        offset = len(both.values) - fresh
        runs = self._runs(part_of(both, slice(offset, None)))
        ends = offset + np.flatnonzero(
            (runs >= self._length) & ((runs - self._length) % self._hop == 0)
        )
        size = min(
            max(_VALUES_AT_ONCE // (self._length * both.values.shape[1]), 1), _WINDOWS_AT_ONCE
        )
        every = np.lib.stride_tricks.sliding_window_view(both.values, self._length, 0)
        for last in (ends[start : start + size] for start in range(0, len(ends), size)):
            first = last + 1 - self._length
            yield Windows(
                every[first].transpose(0, 2, 1),
                last + 1 + self._count - len(both.values),
                None if both.seconds is None else both.seconds[last],
                *(
                    {n: [cells[at] for at in own.tolist()] for n, cells in both.cells.items()}
                    for own in (first, last)
                ),
            )

    def finish(self) -> None:
        if self._held is not None and self._count > self._judged:
            self._runs(self._held)
        self._left_out.short += self._run if self._run < self._length else 0

    def _runs(self, samples: Samples) -> Array:
        """For each, how many good samples lead up to it without a break, with itself."""
        is_bad = np.asarray(np.isnan(samples.values).any(axis=1))
        is_gap = np.zeros(len(is_bad), bool)
        if samples.seconds is not None:
            is_bad |= np.isnan(samples.seconds)
            early = max(self._length - (self._count - len(is_bad)), 0)
            is_gap[~is_bad] = self._are_gaps(samples.seconds[~is_bad], int(np.sum(~is_bad[:early])))
        places = np.arange(1, len(is_bad) + 1)
        before = np.where(is_bad, places, np.where(is_gap, places - 1, -self._run))
        runs: Array = places - np.maximum.accumulate(before)
        ended = np.append(self._run, runs)[:-1][is_bad | is_gap]
        self._left_out.short += int(ended[ended < self._length].sum())
        self._left_out.bad_samples += int(is_bad.sum())
        self._left_out.gaps += int(is_gap.sum())
        self._run = int(runs[-1]) if len(runs) else self._run
        return runs

    def _are_gaps(self, seconds: Array, early: int) -> Array:
        """A clock that is coarser than the samples repeats itself, and one that is set goes back.

        So many `early` samples are of the first window.
        """
        steps = np.diff(seconds, prepend=self._latest)
        self._latest = seconds[-1] if len(seconds) else self._latest
        if self.step is None and len(forward := steps[steps > 0]):
            self.step = float(np.median(forward[: max(np.count_nonzero(steps[:early] > 0), 1)]))
        return np.asarray((steps < 0) | (steps > _GAP_STEPS * (self.step or np.inf)))


def _joined(earlier: Samples | None, later: Samples) -> Samples:
    if earlier is None:
        return later
    seconds = None if later.seconds is None else np.append(earlier.seconds, later.seconds)  # type: ignore[arg-type]
    cells = {name: [*earlier.cells[name], *own] for name, own in later.cells.items()}
    return Samples(np.concatenate([earlier.values, later.values]), seconds, cells)


def part_of(samples: Samples, rows: slice) -> Samples:
    seconds = None if samples.seconds is None else samples.seconds[rows]
    return Samples(
        samples.values[rows], seconds, {n: own[rows] for n, own in samples.cells.items()}
    )
