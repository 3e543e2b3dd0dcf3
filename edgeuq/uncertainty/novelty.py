"""The `novelty` and `hybrid` measures: how far a row's views and input lie from known rows'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeVar

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.errors import BundleError
from edgeuq.uncertainty.evidence import Groups, effective_rows
from edgeuq.uncertainty.limits import ENOUGH_CUT_ROWS
from edgeuq.uncertainty.mixes import GAPS_BELOW, Mixes
from edgeuq.uncertainty.summary import Summary

INPUT = "input"  # stands among the views: a few statistics of the model's raw input
EVEN_MIX = 0.5  # novelty's share of `hybrid`, until a calibration chooses one
FARTHEST = 1e30  # a distance that overflows counts as this
_QUANTILES = 200
_TAIL_DOUBLINGS = 2.0 ** np.arange(-4, 17)
MIN_ROWS = 10  # to fit to, and to rank among

Fit = TypeVar("Fit", bound="Novelty")


@dataclass(frozen=True, eq=False)
class Clusters:
    """The known rows in one view: class means with one shared covariance."""

    mean: Array  # [width]
    whitening: Array  # [width, width]
    centres: Array  # [classes, width]: the class means, centred and whitened

    def __post_init__(self) -> None:
        (width,), (classes, centre_width) = self.mean.shape, self.centres.shape
        if not (classes and self.whitening.shape == (width, width) and centre_width == width):
            raise ValueError("its arrays differ in width")

    @cached_property
    def _half_squares(self) -> Array:
        halves: Array = np.vecdot(self.centres, self.centres) / 2
        return halves

    def log_distance(self, features: Array) -> Array:
        """The log of 1 + each row's least squared Mahalanobis distance to a class mean."""
        if features.shape[1] != len(self.mean):
            raise BundleError("The novelty fit is not of this model. Run `fit novelty` again.")
        # Dot products, not `@`: OpenBLAS would start threads that then spin against ONNX
        # Runtime's, and its sums would depend on the batch.
        white = np.vecdot((features - self.mean)[:, None], self.whitening)
        nearest = (self._half_squares - np.vecdot(white[:, None], self.centres)).argmin(axis=1)
        offset = np.subtract(white, self.centres.take(nearest, axis=0), dtype=np.float64)
        logs: Array = np.log1p(np.vecdot(offset, offset))
        return logs


@dataclass(frozen=True, kw_only=True, eq=False)
class Ranges:
    """Where the statistics of the known rows' inputs lie."""

    medians: Array  # [statistics]
    slopes: Array  # [2, statistics]: what a step below the median adds, and a step above it
    offset: float = 0.0

    def __post_init__(self) -> None:
        (count,) = self.medians.shape
        if not count or self.slopes.shape != (2, count) or not (self.slopes >= 0).all():
            raise ValueError("it does not have two slopes for each statistic, from 0 up")

    def distance(self, statistics: Array) -> Array:
        """That of each row's most unusual statistic, on the scale of the views' distance."""
        above = statistics - self.medians
        steps = np.maximum(-above * self.slopes[0], above * self.slopes[1])
        distances: Array = np.maximum.reduce(steps, axis=1) + self.offset
        return distances


@dataclass(frozen=True, kw_only=True, eq=False)
class Novelty:
    """A stored novelty fit; docs/novelty.md describes it."""

    views: dict[str, Clusters]
    spreads: Array  # [views]: the standard deviation of held-out rows' log distances
    ranks: Array  # of the combined distance, among held-out rows
    measure_ranks: dict[str, Array] = field(default_factory=dict)  # by method: its default measure
    ranges: Ranges | None = None
    mixes: Mixes | None = None
    held_out_rows: int = 0  # among which the ranks are; of groups, what they are worth
    ranked_among: Literal["holdout", "calibration", "training"] = "holdout"
    defers_cut: bool = False  # whether too few of them were cut, to say what such rows are like
    # The hashes of the rows that were only ranked, and shaped no distance.
    ranked_only: Array | None = None

    def __post_init__(self) -> None:
        if self.spreads.shape != (len(self.views),) or not (self.spreads > 0).all():
            raise ValueError("it does not have one positive spread for each view")
        if not all(map(is_rank_table, (self.ranks, *self.measure_ranks.values()))):
            raise ValueError("its ranks are out of order")
        if self.ranges and not self.mixes and not self.ranges.slopes.all():
            raise ValueError("it ignores statistics that are no categories")
        widths = {len(self.views[INPUT].mean)} if INPUT in self.views else set()
        widths |= {len(self.mixes.edges)} if self.mixes else set()
        if not widths <= {len(self.ranges.medians) if self.ranges else 0}:
            raise ValueError("its parts differ in how many statistics they read")

    @cached_property
    def reads(self) -> dict[str, int]:
        """The views that it needs, with their widths."""
        widths = {name: len(clusters.mean) for name, clusters in self.views.items()}
        return widths | ({INPUT: len(self.ranges.medians)} if self.ranges else {})

    def measures(self, method: str) -> tuple[str, ...]:
        return ("novelty", "hybrid") if method in self.measure_ranks else ("novelty",)

    def distance(self, views: Mapping[str, Array]) -> Array:
        own = views
        if self.mixes and self.ranges:
            own = {**views, INPUT: without_gaps(views[INPUT], self.ranges.medians)}
        logs = [clusters.log_distance(own[name]) for name, clusters in self.views.items()]
        distances = combine(logs, self.spreads)
        if self.ranges:
            distances = np.maximum(distances, self.ranges.distance(own[INPUT]))
        if self.mixes:
            distances = np.maximum(distances, self.mixes.distance(views[INPUT]))
        bounded: Array = np.fmin(distances, FARTHEST)
        return bounded

    def novelty(self, views: Mapping[str, Array]) -> Array:
        return rank(self.distance(views), self.ranks)

    def ranked(self: Fit, distances: Array, groups: Groups, cut_rows: int) -> Fit:
        """Among rows at these distances."""
        is_far = distances >= np.quantile(distances, 0.9)
        return replace(
            self,
            ranks=rank_table(distances),
            held_out_rows=round(effective_rows(is_far, groups)),
            defers_cut=cut_rows < ENOUGH_CUT_ROWS,
        )

    def fields(
        self, method: str, summary: Summary, measures: tuple[str, ...], share: float = EVEN_MIX
    ) -> dict[str, Array]:
        """`novelty`, and `hybrid` where the method's default measure, the first, was ranked."""
        novelty = self.novelty(summary.draws.views)
        if unseen := summary.draws.unseen:
            novelty[list(unseen)] = 1
        if method not in self.measure_ranks:
            return {"novelty": novelty}
        # The raw measure, so that calibrating later leaves the stored ranks true.
        doubt = rank(getattr(summary.uncalibrated(), measures[0]), self.measure_ranks[method])
        return {"novelty": novelty, "hybrid": mixed(doubt, novelty, share)}


def without_gaps(statistics: Array, medians: Array) -> Array:
    return np.where(statistics < GAPS_BELOW, medians, statistics)


def mixed(doubt: Array, novelty: Array, share: float) -> Array:
    hybrid: Array = doubt + share * (novelty - doubt)
    return hybrid


def combine(log_distances: Sequence[Array], spreads: Array) -> Array:
    """The sum over the views, each in units of its usual spread."""
    combined: Array = np.add.reduce(np.array(log_distances) / spreads[:, None])
    return combined


def rank_table(reference: Array) -> Array:
    """[2, knots]: ascending values, and the share of the reference that lies below each.

    Beyond the largest value the share still rises toward 1, so that far rows do not tie.
    """
    count = len(reference)
    places = np.linspace(1, count, min(count, _QUANTILES))
    if count > _QUANTILES:  # limits lie near the top, where even steps would be too coarse
        from_top = np.geomspace(1, count / 10, _QUANTILES // 2).round()
        places = np.union1d(places[places < count + 1 - from_top[-1]], count + 1 - from_top)
    shares = places / (count + 1)
    values, tie = np.unique(np.quantile(reference, shares, method="weibull"), return_inverse=True)
    shares = np.bincount(tie, shares) / np.bincount(tie)
    spread = values[-1] - values[0] or 1.0
    tail = values[-1] + spread * _TAIL_DOUBLINGS, 1 - (1 - shares[-1]) / (1 + _TAIL_DOUBLINGS)
    return np.hstack([(values, shares), tail])


def rank(values: Array, table: Array) -> Array:
    """Interpolated, so that a rounding error in a value cannot move its rank by a whole step."""
    return np.asarray(np.interp(values, table[0], table[1]))


def is_rank_table(table: Array) -> bool:
    shaped = table.ndim == 2 and len(table) == 2 and table.size > 0
    return shaped and bool((np.diff(table) >= 0).all())
