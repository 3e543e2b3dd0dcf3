import numpy as np
import pytest
from scipy.stats import binom

from edgeuq import EdgeuqError
from edgeuq.uncertainty.evidence import binomial_cdf
from edgeuq.uncertainty.limits import RankedMistakes, deferral_threshold

# For an uncertainty u, uniform on [0, 1]: the chance of a mistake at u, and its mean up to u.
WORLDS = {
    "rising": (lambda u: 0.3 * u**2, lambda u: 0.1 * u**2),
    "just too high throughout": (lambda u: 0.0505, lambda u: 0.0505),
    "sure of its mistakes": (lambda u: 0.14 * (1 - u) ** 2, lambda u: 0.14 * (1 - u + u**2 / 3)),
}


def simulate(world, trials=1000, rows=400):
    """The true error and the accepted share for each trial; a refusal accepts nothing."""
    chance, true_error = WORLDS[world]
    rng = np.random.default_rng(0)
    results = np.zeros((2, trials))
    for trial in range(trials):
        halves = [RankedMistakes(u, rng.random(rows) < chance(u)) for u in rng.random((2, rows))]
        try:
            accepted = min(deferral_threshold(*halves, 0.05), 1)
        except EdgeuqError:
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
    planning, testing = RankedMistakes(u, u > 0.9), RankedMistakes(u, (u > 0.9) | (u == 0))
    assert 0.9 < deferral_threshold(planning, testing, 0.05) < 0.95


def test_tied_rows_are_accepted_or_deferred_together():
    u = np.repeat([0.0, 1.0], 200)
    outcomes = RankedMistakes(u, np.arange(400) >= 360)
    assert deferral_threshold(outcomes, outcomes, 0.05) == 0


def test_45_right_rows_support_5_percent_and_44_do_not():
    def right(rows):
        return RankedMistakes(np.arange(rows) / 100, np.zeros(rows, bool))

    assert deferral_threshold(right(0), right(45), 0.05) == np.inf
    with pytest.raises(EdgeuqError, match=r"needs 45 .* there are 44"):
        deferral_threshold(right(0), right(44), 0.05)


@pytest.mark.parametrize(("wrong", "rows"), [(0, 0), (0, 45), (9, 300), (7, 7), (4900, 100_000)])
def test_the_binomial_test_agrees_with_scipy(wrong, rows):
    assert binomial_cdf(wrong, rows, 0.05) == pytest.approx(binom.cdf(wrong, rows, 0.05), rel=1e-8)
