import numpy as np
import pytest
from scipy.stats import binom

from edgeuq import EdgeuqError
from edgeuq.uncertainty.evidence import Tally
from edgeuq.uncertainty.limits import ErrorTests, RankedMistakes, deferral_threshold

# For an uncertainty u, uniform on [0, 1]: the chance of a mistake at u, and its mean up to u.
WORLDS = {
    "rising": (lambda u: 0.3 * u**2, lambda u: 0.1 * u**2),
    "just too high throughout": (lambda u: 0.0505, lambda u: 0.0505),
    "sure of its mistakes": (lambda u: 0.14 * (1 - u) ** 2, lambda u: 0.14 * (1 - u + u**2 / 3)),
}


def threshold(uncertainty, mistakes, groups=None):
    return deferral_threshold(ErrorTests(RankedMistakes(uncertainty, mistakes, groups)), 0.05)


def simulate(world, trials=1000, rows=400):
    """The true error and the accepted share for each trial; a refusal accepts nothing."""
    chance, true_error = WORLDS[world]
    rng = np.random.default_rng(0)
    results = np.zeros((2, trials))
    for trial in range(trials):
        u = rng.random(rows)
        tests = ErrorTests(RankedMistakes(u, rng.random(rows) < chance(u)))
        accepted = min(tests.threshold(0.05) or 0, 1)
        if not accepted:
            continue
        results[:, trial] = true_error(accepted), accepted
    return results


@pytest.mark.parametrize("world", WORLDS)
def test_the_true_error_exceeds_the_limit_in_at_most_a_tenth_of_calibrations(world):
    errors, _ = simulate(world)
    assert (errors > 0.05).mean() <= 0.1


def test_the_threshold_is_not_needlessly_strict():
    errors, accepted = simulate("rising")
    assert (errors > 0.05).mean() > 0.02
    assert np.median(accepted) > 0.45  # with endless rows it would be 0.71


def test_one_confident_mistake_does_not_end_the_sequence():
    u = np.linspace(0, 1, 400)
    assert 0.9 < threshold(u, (u > 0.9) | (u == 0)) < 0.95


def test_tied_rows_are_accepted_or_deferred_together():
    u = np.repeat([0.0, 1.0], 200)
    assert 0 < threshold(u, np.arange(400) >= 360) < 1


def test_45_right_rows_support_5_percent_and_44_do_not():
    def right(rows):
        return np.arange(rows) / 100, np.zeros(rows, bool)

    assert threshold(*right(45)) == np.inf
    with pytest.raises(EdgeuqError, match=r"needs 45 .* there are 44"):
        threshold(*right(44))


@pytest.mark.parametrize(("wrong", "rows"), [(0, 0), (0, 45), (9, 300), (7, 7), (4900, 100_000)])
def test_the_binomial_test_agrees_with_scipy(wrong, rows):
    assert Tally.of_rows(wrong, rows).chance(0.05) == pytest.approx(
        binom.cdf(wrong, rows, 0.05), rel=1e-8
    )


def test_45_right_groups_support_5_percent_and_44_do_not():
    rows = np.arange(900)
    assert threshold(rows % 20 / 20, rows < 0, rows // 20) == np.inf
    with pytest.raises(EdgeuqError, match=r"needs 45 groups .* 880 rows form 44\."):
        threshold(rows[20:] % 20 / 20, rows[20:] < 0, rows[20:] // 20)


@pytest.mark.parametrize("seed", range(10))
def test_the_chance_for_groups_is_that_of_random_weights(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 40, rng.integers(12, 100))
    groups = np.repeat(np.arange(len(sizes)), sizes)
    happened = rng.random(len(groups)) < rng.beta(0.5, 5, len(sizes))[groups]
    rows = np.append(sizes, sizes @ sizes / sizes.sum())
    events = np.append(np.bincount(groups, happened), rows[-1])
    weights = rng.exponential(size=(20_000, len(rows)))
    limit = np.quantile(weights @ events / (weights @ rows), 0.9)
    assert Tally.of(happened, groups).chance(limit) == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("count", "wholly"), [(12, 0.06), (50, 0.06), (50, 0.025), (150, 0.025)])
def test_a_few_wholly_wrong_groups_seldom_pass_for_a_low_error(count, wholly):
    rng, groups, passed = np.random.default_rng(0), np.repeat(np.arange(count), 50), 0
    for _ in range(500):
        chances = np.where(rng.random(count) < wholly, 1, 0.0505 - wholly * 0.97)
        passed += Tally.of(rng.random(len(groups)) < chances[groups], groups).shows(0.05)
    assert passed <= 50
