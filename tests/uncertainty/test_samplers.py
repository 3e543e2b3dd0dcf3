import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from edgeuq import EdgeuqError
from edgeuq.uncertainty.keyed import uniform, unit_keys
from edgeuq.uncertainty.samplers import Sampling, independent_keeps, stratified_keeps


def keeps(shape, rate, k, seed=0, name="site"):
    return np.stack(list(stratified_keeps(unit_keys(seed, name, shape), rate, k)))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0.01, 0.99), st.integers(1, 60), st.integers(-5, 2**70))
def test_each_unit_drops_rate_times_k_and_the_rate_is_exact_on_average(rate, k, seed):
    drops = (~keeps((4000,), rate, k, seed)).sum(axis=0)
    assert np.abs(drops - rate * k).max() < 1
    assert drops.mean() == pytest.approx(rate * k, abs=4 * 0.5 / np.sqrt(4000))


def test_each_mask_alone_is_ordinary_dropout_and_each_order_is_as_likely():
    dropped = ~keeps((60_000,), 0.5, 4)
    orders = np.unique(dropped, axis=1, return_counts=True)[1]
    np.testing.assert_allclose(orders, [10_000] * 6, rtol=0.04)
    assert abs(np.corrcoef(dropped[0, :-1], dropped[0, 1:])[0, 1]) < 0.02


def test_independent_masks_drop_each_unit_a_binomial_number_of_times():
    drops = (~np.stack(list(independent_keeps(unit_keys(0, "site", (60_000,)), 0.3, 5)))).sum(0)
    np.testing.assert_allclose(np.bincount(drops) / 60_000, binom.pmf(range(6), 5, 0.3), atol=0.006)


def test_a_mask_over_tokens_does_not_depend_on_the_padded_length():
    np.testing.assert_array_equal(keeps((2, 5, 5), 0.3, 7), keeps((2, 40, 40), 0.3, 7)[..., :5, :5])


def test_seeds_and_sites_draw_apart():
    first = keeps((5000,), 0.5, 2)
    for other in (keeps((5000,), 0.5, 2, seed=1), keeps((5000,), 0.5, 2, name="site#2")):
        assert (first == other).mean() == pytest.approx(0.5, abs=0.03)


def test_the_stream_is_splitmix64():
    # The reference generator's first outputs for the seed 1234567.
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    found = [uniform(np.array([1234567], np.uint64), step)[0] for step in range(3)]
    assert found == [(bits >> 11) / 2**53 for bits in published]


@pytest.mark.parametrize(
    "options",
    [{"k": 0}, {"k": 10_001}, {"k": 2.5}, {"seed": "a"}, {"dropout_rate": 0.0}, {"masks": "none"}],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(EdgeuqError, match=repr(*options.values())):
        Sampling("mc", **options)
