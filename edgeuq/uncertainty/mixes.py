"""How unusual a table's row is in the values that it combines, and in those that it lacks."""

from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array

LARGEST = 1e12  # of a statistic, so that sums of squares fit in float32
GAP = -4 * LARGEST  # stands for a missing value
GAPS_BELOW = -2 * LARGEST


@dataclass(frozen=True, kw_only=True, eq=False)
class Mixes:
    """Each column's values fall into bins, and each pair of columns has a distance for each pair
    of their bins. Bin 0 holds the gaps, and a column that is paired with itself judges those."""

    edges: Array  # float32 [columns, most bins - 1], ascending: a value above n of them is in bin n
    pairs: Array  # [4, pairs]: the two columns, the second's number of bins, and where they start
    distances: Array  # of every pair's cells, in one line

    def __post_init__(self) -> None:
        if self.edges.ndim != 2 or self.pairs.dtype.kind != "i" or self.distances.ndim != 1:
            raise ValueError("its tables of mixes have the wrong form")
        first, second, strides, starts = self.pairs
        if self.pairs.min() < 0 or self.pairs[:2].max() >= len(self.edges):
            raise ValueError("it pairs columns that it does not have")
        last = (self.edges < LARGEST).sum(axis=1)
        if (starts + last[first] * strides + last[second]).max() >= len(self.distances):
            raise ValueError("it lacks the distances of some mixes")

    def distance(self, statistics: Array) -> Array:
        """That of each row's most unusual pair."""
        bins = bins_of(statistics, self.edges)
        first, second, strides, starts = self.pairs
        cells = starts + bins.take(first, 1) * strides + bins.take(second, 1)
        return np.asarray(np.maximum.reduce(self.distances.take(cells, mode="clip"), axis=1))


def bins_of(statistics: Array, edges: Array) -> Array:
    return np.asarray(np.add.reduce(statistics[:, :, None] > edges, axis=2))
