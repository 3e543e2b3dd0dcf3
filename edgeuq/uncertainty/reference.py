"""What the calibration rows' results were like: a few counts, for a monitor to compare with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.evidence import Groups, effective_rows

# A mark's level is the share of the reference on its near side. A negative one looks downward.
HIGH = (0.5, 0.9, 0.99)
MOSTLY_HIGH = (*HIGH, -0.9)
BOTH_WAYS = (*HIGH, -0.5, -0.9, -0.99)

_WRITTEN = 1e-6  # twice the most that a result's seven digits round away
_BATCHING = 1e-4  # how far another batch or device may move a value


@dataclass(frozen=True, kw_only=True, eq=False)
class Profile:
    """Of one way of scoring."""

    # By field, [3, marks]: 1 or -1 for the side that counts, the cut, and the rows beyond it.
    # One of several targets has its position after the field's name, as in `std.0`.
    marks: dict[str, Array]
    answers: Array  # how many rows had each of the task's answers


@dataclass(frozen=True, kw_only=True, eq=False)
class Reference:
    calibration_file: str  # that it belongs to
    rows: int
    calibrated: Profile
    raw: Profile
    independent_share: float = 1.0  # what its rows are worth, where they came in groups

    def __post_init__(self) -> None:
        if not 0 < self.independent_share <= 1:
            raise ValueError("it counts rows that it does not have")
        for profile in (self.calibrated, self.raw):
            tables = profile.marks.values()
            if profile.answers.ndim != 1 or any(t.ndim != 2 or len(t) != 3 for t in tables):
                raise ValueError("its arrays have the wrong shapes")
            counts = np.concatenate([profile.answers, *(table[2] for table in tables)])
            if self.rows < 1 or not ((counts >= 0) & (counts <= self.rows)).all():
                raise ValueError("it counts rows that it does not have")
            if not all(table.size and np.isin(table[0], (-1, 1)).all() for table in tables):
                raise ValueError("a mark has no side")


class ProfileRows:
    """Gathers a profile from the rows' results, in any pieces."""

    def __init__(self, levels: Mapping[str, Sequence[float]]) -> None:
        self._levels = levels
        self._values: dict[str, list[Array]] = {}
        self._answers: list[Array] = []
        self._first_answers: list[Array] = []

    def add(self, fields: Mapping[str, Array], answers: Array) -> None:
        for name in self._levels.keys() & fields.keys():
            self._values.setdefault(name, []).append(fields[name])
        self._answers.append(answers.sum(axis=0))
        self._first_answers.append(answers.argmax(axis=1) if answers.size else np.zeros(0, int))

    def independent_share(self, groups: Groups) -> float:
        """The least that the halves of any field show, or the commonest answer."""
        first = np.concatenate(self._first_answers)
        halves = [first == np.bincount(first).argmax()] if len(first) else []
        for values in map(np.concatenate, self._values.values()):
            halves += [each > np.median(each) for each in np.atleast_2d(values.T)]
        shares = (effective_rows(e.astype(float), groups) / len(e) for e in halves if e.std())
        return min(shares, default=1.0)

    def profile(self) -> Profile:
        marks = {}
        for name in (name for name in self._levels if name in self._values):
            values, levels = np.concatenate(self._values[name]), self._levels[name]
            if values.ndim == 1:
                marks[name] = marks_of(values, levels)
            else:
                marks |= {
                    f"{name}.{at}": marks_of(each, levels) for at, each in enumerate(values.T)
                }
        return Profile(marks=marks, answers=np.sum(self._answers, axis=0))


def marks_of(values: Array, levels: Sequence[float]) -> Array:
    """Rows that tie stay on one side of a cut, however they are rounded later."""
    marks = {}
    for level in levels:
        side = math.copysign(1, level)
        ascending = np.sort(side * values.astype(np.float64))
        value = ascending[min(math.ceil(abs(level) * len(values)), len(values)) - 1]
        cut = value + _WRITTEN * abs(value) + _BATCHING * min(abs(value), np.ptp(ascending))
        marks[side, side * cut] = np.count_nonzero(ascending > cut)
    return np.array([(*mark, count) for mark, count in marks.items()]).T


def marks_of_ranks(rows: int, levels: Sequence[float]) -> Array:
    """For a field that is a rank among so many rows, and so is its own reference."""
    return np.array([(1, level, math.ceil((1 - level) * rows - 1e-9)) for level in levels]).T
