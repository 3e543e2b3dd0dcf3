"""One decision a row from the limits, and the thresholds that keep them.

The threshold on uncertainty is the loosest whose accepted rows have few enough errors
(Angelopoulos et al. 2021, "Learn then Test"). The floor on a label's probability is an order
statistic of the rows that truly have it (Tong, Feng and Li 2018).
"""

import bisect
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.errors import OptionError
from edgeuq.spelling import option, option_for_label
from edgeuq.uncertainty.evidence import (
    RISK,
    Groups,
    Tally,
    among,
    least_rate,
    limits_above,
    rounded_up,
    rows_for_rate,
)
from edgeuq.uncertainty.summary import PREDICTED, Summary
from edgeuq.uncertainty.ties import clear_above

CUT, NOVEL, UNCERTAIN = "cut", "novel", "uncertain"
# A row has the first that applies, but `CUT` comes before all. A pack gives their positions.
REASONS = (None, NOVEL, "may-miss", UNCERTAIN, CUT, "too-wide")
ENOUGH_CUT_ROWS = 30  # for a limit to be tested on such rows

_STEPS, _PLANNED_STEPS = 100, 50
# The first start has room for this many mistakes at the limit, and this share of the risk.
_FIRST_MISTAKES, _FIRST_SHARE = 8, 0.7
_LIKELY = 0.02  # a p-value that most files like this one would bring under the risk
_KEPT_LABELS = 16
_FLOOR_ROUNDING = 1e-4


@dataclass(frozen=True, kw_only=True, eq=False)
class Deferral:
    """The thresholds behind `defer`. A limit that was not asked for has none."""

    novel_above: float | None = None
    miss_floors: Mapping[int, float] = field(default_factory=dict)  # on `Summary.passed_over`
    miss_limits: Mapping[int, float] = field(default_factory=dict)  # as they were asked for
    uncertain_above: float | None = None
    widest_spans: Array | None = None  # [targets], on `Summary.spans`
    defers_cut: bool = False

    @cached_property
    def reasons(self) -> tuple[int, ...]:
        """The places in `REASONS` of those that it can give."""
        floors = self.miss_floors or None
        asked = (self.novel_above, floors, self.uncertain_above, None, self.widest_spans)
        return tuple(place for place, each in enumerate(asked, 1) if each is not None)

    @cached_property
    def _reason_by_bits(self) -> Array:
        """For each set of failed tests, with the first test as the highest bit."""
        names = [None, *(REASONS[place] for place in reversed(self.reasons))]
        return np.array([names[bits.bit_length()] for bits in range(2 ** len(self.reasons))], "O")

    def fields(
        self, summary: Summary, novelty: Array | None, uncertainty: Array | None
    ) -> dict[str, Array]:
        failed = []
        if novelty is not None and self.novel_above is not None:
            failed.append(novelty > self.novel_above)
        if self.miss_floors:
            labels, floors = self._floors
            failed.append(np.logical_or.reduce(summary.passed_over.take(labels, 1) >= floors, 1))
        if uncertainty is not None and self.uncertain_above is not None:
            failed.append(uncertainty > self.uncertain_above)
        if self.widest_spans is not None:
            failed.append(np.logical_or.reduce(summary.spans > self.widest_spans, 1))
        defer, bits = failed[0], failed[0].view(np.uint8)
        for each in failed[1:]:
            defer, bits = defer | each, bits + bits + each
        reasons = self._reason_by_bits.take(bits)
        if unseen := list(summary.draws.unseen):
            defer[unseen], reasons[unseen] = True, NOVEL
        if self.defers_cut and len(cut := summary.draws.cut):
            defer[list(cut)], reasons[list(cut)] = True, CUT
        return {"defer": defer, "defer_reason": reasons}

    @property
    def is_by_uncertainty_alone(self) -> bool:
        return self.reasons == (REASONS.index(UNCERTAIN),)

    @cached_property
    def _floors(self) -> tuple[Array, Array]:
        return np.array(list(self.miss_floors)), np.array(list(self.miss_floors.values()))


class RankedMistakes(NamedTuple):
    uncertainty: Array  # [rows]
    mistakes: Array  # [rows], bool
    groups: Groups = None

    def accepted(self, threshold: float) -> Tally:
        rows = self.uncertainty <= threshold
        return Tally.of(self.mistakes[rows], among(self.groups, rows))


class ErrorTests:
    """The candidate thresholds, from strict to loose, tested for any limit.

    No label of the tested rows has a say in the candidates or the starts, so a test that passes
    may hand its share of the risk to the next (Wiens 2003). `planning` rows fix both instead.
    """

    def __init__(
        self, tested: RankedMistakes, planning: RankedMistakes | None = None, risk: float = RISK
    ) -> None:
        self._tested, self._planning, self.risk = tested, planning, risk
        ascending = np.sort((planning or tested).uncertainty)
        steps = _STEPS if planning is None else _PLANNED_STEPS
        places = np.unique((np.arange(1, steps) / steps * len(ascending)).astype(int))
        candidates = [clear_above(ascending, at) for at in places[: len(ascending)].tolist()]
        self._thresholds: list[float] = sorted({*candidates, np.inf})
        self._tally = functools.cache(tested.accepted)

    @property
    def whole(self) -> Tally:
        return self._tally(np.inf)

    def threshold(self, max_error: float) -> float | None:
        """None where the rows cannot show that limit."""
        starts, passed, share = self._starts(max_error), None, 0.0
        for threshold in self._thresholds:
            share += starts.get(threshold, 0.0)
            if share and self._tally(threshold).shows(max_error, share * self.risk):
                passed = threshold
            else:
                share = 0.0
        return passed

    def least_error(self, above: float = 1e-5) -> float | None:
        """The lowest limit of two digits, above that one, that the rows can show."""
        groups = self._sizes[1].max()
        could = (limit for limit in limits_above(above) if (1 - limit) ** groups <= self.risk)
        return next((limit for limit in could if self.threshold(limit) is not None), None)

    def growth_needed(self, max_error: float) -> float | None:
        """About how many times the rows would show it; None if they suggest that none would."""
        median = int(self._sizes[0].searchsorted(self.whole.total_rows / 2))  # the last start
        tallies = [self._tally(threshold) for threshold in self._thresholds[: median + 1]]
        within = [each for each in tallies if each.total_events < max_error * each.total_rows]
        for growth in np.geomspace(1.5, 1e4, 50).tolist():
            grown = (each._replace(times=each.times * growth) for each in within)
            if any(each.chance(max_error) <= _LIKELY for each in grown):
                return float(growth)
        return None

    @cached_property
    def _sizes(self) -> Array:
        """[2, thresholds]: the accepted rows, and their even groups."""
        tallies = map(self._tally, self._thresholds)
        return np.array([(each.total_rows, each.even_groups) for each in tallies]).T

    def _starts(self, max_error: float) -> dict[float, float]:
        """Thresholds, with their shares of the risk.

        The median alone would refuse every hard task, and a start among the surest rows alone
        would die on a few confident mistakes.
        """
        if self._planning:
            rows, wrong = self._planned
            error = (wrong + 1) / (rows + 2)
            room = (max_error - error) * np.sqrt(rows / (error * (1 - error)))
            return {self._thresholds[room.argmax()]: 1.0}

        def first_with(rows: float, risk: float) -> float:
            could_pass = (self._sizes[0] >= rows) & ((1 - max_error) ** self._sizes[1] <= risk)
            return self._thresholds[int(could_pass.argmax())] if could_pass.any() else np.inf

        median = first_with(len(self._tested.mistakes) / 2, self.risk)
        sure = first_with(_FIRST_MISTAKES / max_error, _FIRST_SHARE * self.risk)
        return {sure: _FIRST_SHARE, median: 1 - _FIRST_SHARE} if sure < median else {median: 1.0}

    @cached_property
    def _planned(self) -> Array:
        tallies = map((self._planning or self._tested).accepted, self._thresholds)
        return np.array([(each.total_rows, each.total_events) for each in tallies]).T


def deferral_threshold(tests: ErrorTests, max_error: float, file_rows: int = 0) -> float:
    """Rows whose uncertainty is above this are deferred. `file_rows` counts the untested too."""
    if (threshold := tests.threshold(max_error)) is not None:
        return threshold
    whole, needed, is_grouped = (
        tests.whole,
        rows_for_rate(max_error, tests.risk),
        _has_groups(tests.whole),
    )
    unit, total = ("groups", int(whole.times.sum())) if is_grouped else ("rows", whole.total_rows)
    total = total if is_grouped else max(total, file_rows)
    if whole.even_groups < needed:
        cause = f"An error of at most {max_error} needs {_shortage(needed, whole, 'to test it')}"
    else:
        cause = (
            f"The calibration rows cannot show an error of at most {max_error}, even among the "
            "more certain of them."
        )
    fewest = max(needed, total + 1)
    if (growth := tests.growth_needed(max_error)) is None:
        takes = (
            f"It would take at least {fewest:,} {unit}, but at the error of these no number would."
        )
    else:
        likely = int(rounded_up(max(growth * total, fewest)))
        takes = f"It would probably take {likely:,} {unit} or more."
        if needed > total + 1:  # or that says only that these are too few
            takes = f"It would take at least {needed:,} {unit}, and probably {likely:,} or more."
    if (least := tests.least_error(max_error)) is None:
        raise OptionError(f"{cause} They support no limit on errors at all. {takes}")
    raise OptionError(
        f"{cause} The nearest that they support is {option('--max-error', least)}. {takes} "
        f"Calibrate on more {unit}, or allow more error."
    )


def _has_groups(tally: Tally) -> bool:
    """Not so for a few copies among rows that otherwise stand alone."""
    return tally.usual_size > 1.1


def _shortage(needed: int, tally: Tally, which: str) -> str:
    count, even = int(tally.times.sum()), int(tally.even_groups)
    if not _has_groups(tally):
        return f"{needed:,} calibration rows {which}, and there are {even:,}."
    uneven = f", which count as {even:,} of one size" * (even < count)
    return (
        f"{needed:,} groups of calibration rows {which}, and the {tally.total_rows:,} rows form "
        f"{count:,}{uneven}."
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class Chances:
    """What a calibration's rows gave the labels that they passed over."""

    calibration_file: str  # that it belongs to
    of_truth: Array  # [tested rows, longest list], laid out as the calibration's `truth`
    labels: Array  # [rows, at most 16]: the likeliest
    of_labels: Array  # of the same shape

    def __post_init__(self) -> None:
        (_, width), (_, _) = self.labels.shape, self.of_truth.shape
        if not width or self.of_labels.shape != self.labels.shape:
            raise ValueError("its arrays differ in length")

    def deferred(self, floors: Mapping[int, float], mistakes: Array) -> Array:
        """Which rows reach a floor: bool [rows].

        Where a label that was not kept might, a right row counts as deferred and a wrong one as
        accepted, which can only overstate the error among the accepted.
        """
        deferred, least_kept = np.zeros(len(mistakes), bool), self.of_labels.min(axis=1)
        for label, floor in floors.items():
            is_label = self.labels == label
            deferred |= (is_label & (self.of_labels >= floor)).any(axis=1)
            deferred |= ~is_label.any(axis=1) & (least_kept >= floor) & ~mistakes
        return deferred


def likeliest(passed_over: Array) -> tuple[Array, Array]:
    """The labels that `Chances` keeps of each row, and their values."""
    count = min(_KEPT_LABELS, passed_over.shape[1])
    labels = np.argpartition(passed_over, -count, axis=1)[:, -count:].astype(np.int32)
    return labels, np.take_along_axis(passed_over, labels, axis=1)


def miss_floor(
    chances: Array, limit: float, groups: Groups = None, risk: float = RISK
) -> float | None:
    """Rows that pass the label over with at least this probability are deferred.

    `chances` is `passed_over` of the label, for the rows that truly have it. None where they are
    too few.
    """
    missed = np.sort(chances[chances != PREDICTED])
    turns = np.where(chances == PREDICTED, np.inf, chances).argsort().argsort()
    allowed = -1 + bisect.bisect(
        range(len(missed) + 1),
        False,
        key=lambda n: not Tally.of(turns < n, groups).shows(limit, risk),
    )
    if allowed < 0:
        return None
    if allowed == len(missed):
        return np.inf
    return -clear_above(-missed[::-1], len(missed) - 1 - allowed, rounding=_FLOOR_ROUNDING)


def too_few_rows(
    label: str, limit: float, own: Tally, file_rows: int, risk: float = RISK
) -> OptionError:
    """`own` holds the rows that truly have the label."""
    needed, unit = rows_for_rate(limit, risk), "groups" if _has_groups(own) else "rows"
    shortage = _shortage(needed, own, f"that truly are {label}")
    cause = f"{option_for_label('--max-miss', label, limit)} needs {shortage}"
    if (least := least_rate(int(own.even_groups), risk)) is None:
        return OptionError(f"{cause} Calibrate on such rows, or drop {option('--max-miss')}.")
    growth = needed / own.even_groups
    takes = f"{int(rounded_up(growth * file_rows)):,} rows at their present share"
    if _has_groups(own):
        takes = f"{max(round(growth * own.times.sum()), needed):,} groups like these"
    return OptionError(
        f"{cause} The nearest that they support is {option_for_label('--max-miss', label, least)}. "
        f"It would take about {takes}. Calibrate on more {unit}, or allow more misses."
    )
