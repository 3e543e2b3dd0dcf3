"""The `novelty` and `hybrid` measures: how far a row's views lie from those of known rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.ranks import is_rank_table, rank
from edgeuq.uncertainty.summary import Summary

_NOVELTY_SHARE = 0.5  # of `hybrid`


@dataclass(frozen=True, kw_only=True, eq=False)
class Novelty:
    """A stored novelty fit; docs/novelty.md describes it. The first three fields are by view."""

    mean: dict[str, Array]  # [width]
    whitening: dict[str, Array]  # [width, width]
    centres: dict[str, Array]  # [classes, width]: the class means, centred and whitened
    usual: dict[str, Array]  # [2]: the location and scale of held-out rows' log distances
    ranks: Array  # of the combined distance, among held-out rows
    measure_ranks: dict[str, Array] = field(default_factory=dict)  # by method: its default measure

    def __post_init__(self) -> None:
        if not self.mean or not all(map(is_rank_table, (self.ranks, *self.measure_ranks.values()))):
            raise ValueError("it has no views, or its ranks are out of order")
        for view, mean in self.mean.items():
            (width,), (classes, centre_width) = mean.shape, self.centres[view].shape
            square = self.whitening[view].shape == (width, centre_width) == (width, width)
            if not (square and classes and self.usual[view].shape == (2,) and self.usual[view][1]):
                raise ValueError(f"the arrays for the view {view!r} do not fit together")

    def measures(self, method: str) -> tuple[str, ...]:
        return ("novelty", "hybrid") if method in self.measure_ranks else ("novelty",)

    def novelty(self, views: Mapping[str, Array]) -> Array:
        distances = {
            view: log_distance(views[view] - mean, self.whitening[view], self.centres[view])
            for view, mean in self.mean.items()
        }
        return rank(combine(distances, self.usual), self.ranks)

    def fields(self, method: str, summary: Summary, measures: tuple[str, ...]) -> dict[str, Array]:
        """`novelty`, and `hybrid` where the method's default measure, the first, was ranked."""
        novelty = self.novelty(summary.draws.views)
        if method not in self.measure_ranks:
            return {"novelty": novelty}
        # The raw measure, so that calibrating later leaves the stored ranks true.
        doubt = rank(getattr(summary.uncalibrated(), measures[0]), self.measure_ranks[method])
        return {"novelty": novelty, "hybrid": doubt + _NOVELTY_SHARE * (novelty - doubt)}


def log_distance(centred: Array, whitening: Array, centres: Array) -> Array:
    """The log of 1 + each row's least squared Mahalanobis distance to a class mean."""
    # Dot products, not `@`: OpenBLAS would start threads that then spin against ONNX Runtime's,
    # and its sums would depend on the batch.
    white = np.vecdot(centred[:, None], whitening).astype(np.float64)
    to_centres = np.vecdot(centres, centres) - 2 * np.vecdot(white[:, None], centres)
    logs: Array = np.log1p(np.vecdot(white, white) + np.minimum.reduce(to_centres, axis=1))
    return logs


def combine(log_distances: Mapping[str, Array], usual: Mapping[str, Array]) -> Array:
    """One distance from those of all the views, each in units of its usual spread."""
    standard = [(logs - usual[view][0]) / usual[view][1] for view, logs in log_distances.items()]
    combined: Array = np.logaddexp.reduce(standard)
    return combined
