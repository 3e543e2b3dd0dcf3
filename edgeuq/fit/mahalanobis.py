"""Fitting Mahalanobis distances: class means with one shared, shrunk covariance for each view."""

from collections.abc import Mapping

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.novelty import Clusters, Novelty, combine
from edgeuq.uncertainty.ranks import rank_table

_LEAST_SPREAD = 1e-3  # so that a view in which nothing varies does not magnify rounding errors


def fit_distances(
    known: Mapping[str, Array],
    classes: Array,
    held_out: Mapping[str, Array],
    measures: Mapping[str, Array],
) -> Novelty:
    """Views are [rows, width]. `measures` has each method's default measure on held-out rows."""
    views = {name: fit_clusters(features, classes) for name, features in known.items()}
    logs = [clusters.log_distance(held_out[name]) for name, clusters in views.items()]
    spreads = np.array([max(values.std(), _LEAST_SPREAD) for values in logs])
    return Novelty(
        views=views,
        spreads=spreads,
        ranks=rank_table(combine(logs, spreads)),
        measure_ranks={method: rank_table(values) for method, values in measures.items()},
    )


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
