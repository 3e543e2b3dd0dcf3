"""How long a stream's results stay alike, and so how much each of them counts as evidence.

Results that lie further apart differ in more of their events, until they are as different as any
two. That distance is the stride, and a row counts as one part in a stride.
"""

from dataclasses import dataclass, replace
from statistics import median_high
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array

MOST_EVENTS = 62  # as bits of one number
LONGEST_STRIDE = 256
_FIRST_LOOK, _BLOCK = 16, 1024  # rows. The first block is looked at whenever it has doubled.
_LOOKS_KEPT = 3  # a change makes neighbours alike for one block, which the median passes over
_AS_DIFFERENT = 0.87  # of the most that any distance shows
_NOISE, _SURELY = 1.5, 2.5  # standard errors
_STILL = 0.25  # of the differences that the reference would show: fewer tell nothing


class Usual(NamedTuple):
    """For each event."""

    shares: Array  # in the reference
    subjects: Array  # a number for its subject


@dataclass(frozen=True, kw_only=True)
class Likeness:
    """It changes only at fixed rows, so a stream gives the same in any pieces."""

    strides: tuple[int, ...] = (_FIRST_LOOK,)  # by the latest looks
    is_settled: bool = False  # whether a whole block has shown one
    codes: tuple[int, ...] = ()  # the events of each row of this block
    since_label: int = LONGEST_STRIDE  # rows

    def __post_init__(self) -> None:
        if not self.strides or min(self.strides) < 1 or len(self.codes) >= _BLOCK:
            raise ValueError("its stride is impossible")

    @property
    def stride(self) -> int:
        return median_high(self.strides)

    def advanced(
        self, events: Array, usual: Usual, labelled: Array
    ) -> tuple["Likeness", Array, Array]:
        """With the weight of each row, and of each at the places that are `labelled`.

        `events` is bool [rows, events].
        """
        codes, own = (events @ (1 << np.arange(events.shape[1]))).tolist(), self
        strides: list[int] = []
        while (start := len(strides)) < len(codes):
            look = max(_FIRST_LOOK, 1 << len(own.codes).bit_length())
            new = codes[start : start + (_BLOCK if own.is_settled else look) - len(own.codes)]
            strides += [own.stride] * len(new)
            own = own._with((*own.codes, *new), look, usual)
        weights = 1 / np.array(strides, float)
        # Labels that lie a stride apart count fully.
        gaps = np.diff(labelled, prepend=-1 - self.since_label)
        since = len(codes) - 1 - int(labelled[-1] if len(labelled) else -1 - self.since_label)
        own = replace(own, since_label=min(since, LONGEST_STRIDE))
        return own, weights, np.minimum(gaps * weights[labelled], 1)

    def _with(self, codes: tuple[int, ...], look: int, usual: Usual) -> "Likeness":
        is_whole = len(codes) == _BLOCK
        if not is_whole and (self.is_settled or len(codes) < look):
            return replace(self, codes=codes)
        stride = _stride_of(np.array(codes), usual)
        if self.is_settled:
            strides = (*self.strides, stride)[-_LOOKS_KEPT:] if stride else self.strides
        elif stride and len(codes) > LONGEST_STRIDE:  # an early change must not pass for likeness
            strides = (min(stride, 2 * self.stride if self.stride > 1 else 1),) * 2
        else:  # until rows are seen to differ, all so far may be one scene
            strides = (stride or max(self.stride, min(len(codes), LONGEST_STRIDE)),) * 2
        is_settled = self.is_settled or (is_whole and bool(stride))
        kept = () if is_whole else codes
        return replace(self, strides=strides, is_settled=is_settled, codes=kept)


def _stride_of(codes: Array, usual: Usual) -> int | None:
    """Of all events together, or of one subject if that is surely longer."""
    bits = codes[:, None] >> np.arange(len(usual.shares)) & 1
    lags = [2**power for power in range((len(codes) // 4).bit_length())]
    subjects = usual.subjects[:, None] == np.unique(usual.subjects)
    parts = np.column_stack([np.ones(len(subjects)), subjects])
    flips = [(bits[lag:] != bits[:-lag]) @ parts for lag in lags]
    rates = np.array([each.mean(axis=0) for each in flips])
    most, noise = rates.max(axis=0), flips[-1].std(axis=0) / np.sqrt(len(codes))
    if most[0] <= _STILL * (independent := 2 * usual.shares @ (1 - usual.shares)):
        return None
    enough = _AS_DIFFERENT * most - _SURELY * noise
    # A short look is noisy, so it goes by the reference too: rows cannot differ much more.
    hoped = max(most[0] - _NOISE * noise[0], _AS_DIFFERENT * independent)
    enough[0] = min(_AS_DIFFERENT * most[0], hoped)
    stride = lags[int((rates >= enough).argmax(axis=0).max())]
    return None if stride == lags[-1] < LONGEST_STRIDE else stride
