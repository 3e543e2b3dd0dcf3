"""From a table's known rows to `Mixes`: which values of two columns do not go together."""

import itertools
import math
from collections.abc import Collection

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.mixes import GAPS_BELOW, LARGEST, Mixes, bins_of

_MOST_CATEGORIES, _MOST_LEVELS, _QUANTILE_BINS = 64, 16, 8
_MOST_PAIRED_COLUMNS, _MOST_PAIRS = 128, 256
_RARE_GAPS = 0.01  # a column that is missing more often may be so without surprise
_UNIT = math.log(10)  # a mix that is ten times rarer than chance lies at a distance of 1


def fit_mixes(statistics: Array, categories: Collection[int]) -> Mixes:
    """A distance is the log of how many rows chance would put in a cell, over how many lie there.

    So a category that is merely rare is no surprise, but a common one in new company is.
    """
    rows, width = statistics.shape
    own = [_edges(statistics[:, at], at in categories) for at in range(width)]
    edges = np.full((width, max(map(len, own))), 2 * LARGEST, np.float32)
    for at, each in enumerate(own):
        edges[at, : len(each)] = each
    bins = np.column_stack([bins_of(statistics[:, [n]], edges[[n]]) for n in range(width)])
    sizes = [len(each) + 1 for each in own]

    def table(first: int, second: int) -> Array:
        cells = bins[:, first] * sizes[second] + bins[:, second]
        counts = np.bincount(cells, minlength=sizes[first] * sizes[second])
        counts = counts.reshape(sizes[first], sizes[second])
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / rows
        return np.asarray(np.log((expected + 1) / (counts + 1)).clip(0))

    paired = sorted(range(width), key=lambda at: at not in categories)[:_MOST_PAIRED_COLUMNS]
    tables = {pair: table(*pair) for pair in itertools.combinations(paired, 2)}
    telling = sorted(tables, key=lambda pair: -tables[pair].max())[:_MOST_PAIRS]
    tables = {pair: tables[pair] for pair in telling}
    for at, gaps in enumerate((bins == 0).sum(axis=0).tolist()):
        tables[at, at] = np.zeros((sizes[at], 1))  # with a stride of 0, its bin is its place
        surprise = math.log(_RARE_GAPS * rows / gaps) if gaps else max(math.log(rows), 3 * _UNIT)
        tables[at, at][0] = max(surprise, 0)
    starts = np.cumsum([0, *(each.size for each in tables.values())])
    pairs = [(a, b, sizes[b] * (a != b), n) for (a, b), n in zip(tables, starts, strict=False)]
    distances = np.concatenate([each.ravel() for each in tables.values()]) / _UNIT
    return Mixes(edges=edges, pairs=np.array(pairs).T, distances=distances)


def _edges(column: Array, is_category: bool) -> Array:
    """Midway between known values, so that rounding moves none, and no row's value is stored."""
    known = np.sort(column[column > GAPS_BELOW]).astype(np.float64)
    levels = np.unique(known)
    below = np.arange(max(len(levels) - 1, 0))
    if len(levels) > (_MOST_CATEGORIES if is_category else _MOST_LEVELS):
        marks = known[np.arange(1, _QUANTILE_BINS) * len(known) // _QUANTILE_BINS]
        below = np.unique(levels.searchsorted(marks).clip(max=len(levels) - 2))
    return np.concatenate([[GAPS_BELOW], (levels[below] + levels[below + 1]) / 2])
