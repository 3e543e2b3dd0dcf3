"""From known rows' views to a `Novelty`: class means and a shrunk covariance for each view."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.fit.mixes import fit_mixes
from edgeuq.modalities.statistics import InputStatistics
from edgeuq.runtime.engine import Method
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.distributions import normal_scores
from edgeuq.uncertainty.groups import numbered
from edgeuq.uncertainty.mixes import GAPS_BELOW
from edgeuq.uncertainty.novelty import (
    INPUT,
    Clusters,
    Novelty,
    Ranges,
    combine,
    rank_table,
    without_gaps,
)
from edgeuq.uncertainty.summary import Draws

_LEAST_SPREAD = 1e-3  # so that a view in which nothing varies does not magnify rounding errors
_ROWS_FOR_A_MEAN = 5  # different ones; classes with fewer share one
_LEFT_OUT = -1
_FAR = 0.99  # the quantile at which the input's distance is matched to the views'


def default_measure(method: Method, draws: Draws, labels: tuple[str, ...]) -> Array:
    output = method.head.output
    summary = OUTPUT_KINDS[output.kind](draws, output, np.array(labels, np.str_))
    values: Array = getattr(summary, method.head.measures()[0])
    return values


def clusters_of(classes: Array, hashes: Array) -> Array:
    """Each row's cluster, or `_LEFT_OUT`.

    The mean of one row would give that row away, and the mean of a few would tell nothing of how
    rows vary. So rare classes share a cluster, and are left out if even that is too small.
    """
    clusters = np.unique(classes, return_inverse=True)[1] + 1
    first = np.unique(np.column_stack([clusters, numbered(hashes)]), axis=0, return_index=True)[1]
    clusters[np.bincount(clusters[first])[clusters] < _ROWS_FOR_A_MEAN] = 0
    is_too_small = len(np.unique(hashes[clusters == 0])) < _ROWS_FOR_A_MEAN
    return np.where((clusters == 0) & is_too_small, _LEFT_OUT, clusters)


def fit_distances(
    known: Mapping[str, Array],
    classes: Array,
    held_out: Mapping[str, Array],
    measures: Mapping[str, Array],
    statistics: InputStatistics | None = None,
) -> Novelty:
    """Views are [rows, width], and `INPUT` may be among them, as `statistics` gave it.

    `classes` comes from `clusters_of`. `measures` has each method's default measure on the
    held-out rows.
    """
    known = {name: rows[classes != _LEFT_OUT] for name, rows in known.items()}
    classes, given = classes[classes != _LEFT_OUT], held_out
    views = {name: fit_clusters(rows, classes) for name, rows in known.items() if name != INPUT}
    categories, mixes = list(statistics.categories) if statistics else [], None
    if not views or (statistics and statistics.is_mixed):
        mixes, medians = fit_mixes(known[INPUT], categories), _medians(known[INPUT])
        known[INPUT] = without_gaps(known[INPUT], medians)
        held_out = {**held_out, INPUT: without_gaps(held_out[INPUT], medians)}
        views = views or {INPUT: _clusters_of_numbers(known[INPUT], classes, categories)}
    logs = [clusters.log_distance(held_out[name]) for name, clusters in views.items()]
    spreads = np.array([max(values.std(), _LEAST_SPREAD) for values in logs])
    distances, ranges = combine(logs, spreads), None
    if INPUT in known and known[INPUT].size:
        ranges = fit_ranges(known[INPUT])
        ranges.slopes[:, categories] = 0  # codes have no order
        slope, offset = _scale_of(distances, ranges.distance(held_out[INPUT]))
        ranges = Ranges(medians=ranges.medians, slopes=ranges.slopes * slope, offset=offset)
    if mixes:
        slope, offset = _scale_of(distances, mixes.distance(given[INPUT]))
        mixes = replace(mixes, distances=mixes.distances * slope + offset)
    fit = Novelty(
        views=views,
        spreads=spreads,
        ranks=rank_table(distances),
        measure_ranks={method: rank_table(values) for method, values in measures.items()},
        ranges=ranges,
        mixes=mixes,
        held_out_rows=len(distances),
    )
    return replace(fit, ranks=rank_table(fit.distance(given)))


def _medians(statistics: Array) -> Array:
    present = (column[column > GAPS_BELOW] for column in statistics.T)
    return np.array([np.median(each) if len(each) else 0.0 for each in present])


def _clusters_of_numbers(statistics: Array, classes: Array, categories: list[int]) -> Clusters:
    """A model without features, as trees are, has its standardised columns for a view."""
    mean, std = statistics.mean(axis=0, dtype=np.float64), statistics.std(axis=0, dtype=np.float64)
    weights = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-6 * np.abs(mean))
    weights[categories] = 0
    clusters = fit_clusters((statistics - mean) * weights, classes)
    whitening = (clusters.whitening * weights).astype(np.float32)
    return Clusters(mean.astype(np.float32), whitening, clusters.centres)


def fit_ranges(statistics: Array) -> Ranges:
    """A distance of 1 is about where a statistic's known values end, on either side of the median.

    Each side takes the widest normal that any of several quantiles implies. The middle alone would
    let a long tail outshout the other statistics, and the end alone a bound that many rows lie on.
    """
    rows, count = statistics.shape
    tail = min(max((1 - _FAR) / count, 2 / rows), 0.1)  # one stray row must not set an end
    shares = np.geomspace(tail, 0.1, 4)
    quantiles = np.quantile(statistics.astype(np.float64), [0.5, *shares, *(1 - shares)], axis=0)
    medians, scores = quantiles[0], normal_scores(shares)[:, None]
    reach = (np.abs(quantiles[1:] - medians).reshape(2, -1, count) * scores[0] / scores).max(axis=1)
    widest = np.abs(statistics - medians).max(axis=0)
    reach = np.where(reach.any(axis=0), np.maximum(reach, reach[::-1] / 10), widest)
    # What never varied must not magnify rounding errors.
    least = np.where(widest > 0, 1e-4 * np.abs(medians), _LEAST_SPREAD * np.abs(medians).clip(1))
    return Ranges(medians=medians, slopes=1 / np.maximum(reach, least).clip(1e-20))


def _scale_of(distances: Array, own: Array) -> tuple[float, float]:
    """A slope and an offset by which the input's distance agrees with the views' on what is far.

    Nearer in, it falls away twice as fast. So it decides only for unusual rows, and leaves the
    order of ordinary ones to the views.
    """
    usual, far = np.quantile(distances, [0.5, _FAR])
    own_usual, own_far = np.quantile(own, [0.5, _FAR])
    slope = 2 * max(far - usual, 1.0) / max(own_far - own_usual, 0.25)
    return slope, float(far - slope * max(own_far, 1.0))


def shrunk_covariance(residuals: Array) -> Array:
    """Ledoit and Wolf's (2004) blend of the covariance with a multiple of the identity."""
    rows, width = residuals.shape
    covariance = residuals.T @ residuals / rows
    target = (np.trace(covariance) / width or 1.0) * np.eye(width)
    fourth_moment = np.square(np.vecdot(residuals, residuals)).mean()
    noise = (fourth_moment - np.square(covariance).sum()) / rows
    signal = np.square(covariance - target).sum()
    # The floor is for directions in which nothing varies, as after a layer norm.
    share = np.clip(noise / signal, 1e-4, 1) if signal else 1.0
    shrunk: Array = (1 - share) * covariance + share * target
    return shrunk


def fit_clusters(features: Array, classes: Array) -> Clusters:
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = features.astype(np.float64) - mean
    present, member = np.unique(classes, return_inverse=True)
    class_means = np.stack([centred[classes == label].mean(axis=0) for label in present])
    variances, axes = np.linalg.eigh(shrunk_covariance(centred - class_means[member]))
    whitening = np.ascontiguousarray((axes / np.sqrt(variances)).T, np.float32)
    return Clusters(mean, whitening, (class_means @ whitening.T).astype(np.float32))
