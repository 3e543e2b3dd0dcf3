import numpy as np
import pytest
from scipy import stats

from edgeuq.bench import intervals
from edgeuq.uncertainty.metrics import confidence_bins

pytestmark = pytest.mark.usefixtures("hurried")


def means(columns):
    names = [str(number) for number in range(len(columns))]
    found = intervals.bootstrap(
        lambda rows: dict(zip(names, columns[:, rows].mean(axis=1), strict=True)), columns.shape[1]
    )
    return list(found.values())


def test_bootstrap_intervals_cover_the_truth():
    estimates = [each.estimate() for each in means(np.random.default_rng(0).random((500, 200)))]
    assert 0.91 < np.mean([each.low < 0.5 < each.high for each in estimates]) < 0.98


def test_each_group_keeps_its_size_in_every_resample():
    found = intervals.bootstrap(lambda rows: {"second": (rows >= 30).sum()}, 30, 7)
    assert set(found["second"].replicates) == {7}


@pytest.mark.parametrize("hits", [0, 13, 40])
def test_shares_have_wilson_intervals(hits):
    found = intervals.share(np.arange(40) < hits)
    expected = stats.binomtest(hits, 40).proportion_ci(method="wilson")
    assert (found.low, found.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("count", [6, 20, 100, 1000])
def test_the_interval_of_a_median_has_its_level(count):
    outside = intervals.median(np.arange(count)).low
    assert 0.95 <= 1 - 2 * stats.binom.cdf(outside, count, 0.5) < 0.99


@pytest.mark.parametrize("true_error", [0, 0.1])
def test_ece_intervals_cover_the_truth_even_at_zero(true_error):
    random, covered = np.random.default_rng(0), 0
    for _ in range(60):
        confidence = random.uniform(0.5, 1, 400)
        correct = random.random(400) < confidence - true_error
        found = intervals.calibration_error(confidence_bins(confidence), correct - confidence)
        covered += found.low <= true_error <= found.high < true_error + 0.2
    assert covered >= 54
