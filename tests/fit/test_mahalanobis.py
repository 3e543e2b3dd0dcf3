import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf

from edgeuq.fit.distances import fit_clusters, fit_distances, shrunk_covariance


def clusters(rows, seed, width=12):
    """Three classes with one skewed covariance, far from the origin."""
    shape = np.random.default_rng(99)
    mixing, means = shape.normal(size=(width, width)), shape.normal(50, 5, (3, width))
    classes = np.arange(rows) % 3
    noise = np.random.default_rng(seed).normal(size=(rows, width))
    return (noise @ mixing + means[classes]).astype(np.float32), classes


def test_the_covariance_agrees_with_scikit_learn():
    residuals = np.random.default_rng(0).normal(size=(40, 12)) * np.arange(12)
    expected, _ = ledoit_wolf(residuals, assume_centered=True)
    assert shrunk_covariance(residuals) == pytest.approx(expected)


def test_the_distance_is_the_least_mahalanobis_distance_to_a_class_mean():
    (known, classes), (new, _) = clusters(300, 0), clusters(50, 1)
    fit = fit_clusters(known, classes * 2)  # classes 1 and 3 are absent
    means = np.stack([known[classes == c].mean(axis=0, dtype=np.float64) for c in range(3)])
    precision = np.linalg.inv(shrunk_covariance(known - means[classes]))
    expected = cdist(new, means, "mahalanobis", VI=precision).min(axis=1)
    assert np.sqrt(np.expm1(fit.log_distance(new))) == pytest.approx(expected, rel=1e-4)


def test_known_rows_rank_evenly_and_a_shift_in_either_view_stands_out():
    def views(rows, seed):
        return {"last": clusters(rows, seed)[0], "middle": clusters(rows, seed + 10)[0] * 100}

    fit = fit_distances(views(900, 0), np.arange(900) % 3, views(900, 1), {})
    new = views(900, 2)
    assert np.quantile(fit.novelty(new), [0.1, 0.5, 0.9]) == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.05
    )
    for view in new:
        assert np.median(fit.novelty(new | {view: new[view] * 1.2})) > 0.99


@pytest.mark.parametrize("spread", [0, 1])
def test_fewer_rows_than_features_and_constant_features_still_rank(spread):
    known, held_out = np.random.default_rng(0).normal(size=(2, 10, 64)).astype(np.float32) * spread
    known[:, :8] = held_out[:, :8] = 0
    fit = fit_distances({"v": known}, np.arange(10) % 2, {"v": held_out}, {})
    assert fit.novelty({"v": held_out + 10}).min() > fit.novelty({"v": held_out}).max()
