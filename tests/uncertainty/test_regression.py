"""The regression kinds, their calibration and their intervals."""

import numpy as np
import pytest
from scipy.stats import norm

from edgeuq import EdgeuqWarning
from edgeuq.bundle import Head
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.tasks.regression import Regression
from edgeuq.tasks.regression.noise import tune_noise
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import SAMPLERS, Noise, Sampling
from edgeuq.uncertainty.summary import Draws, Output
from tests.backports import catch_warnings
from tests.fitting import calibrate_draws

LEVELS = (0.1, 0.4, 0.8)
OUTPUTS = {
    "value": Output(kind="value", width=1),
    "gaussian": Output(kind="gaussian", width=2),
    "quantiles": Output(kind="quantiles", width=3, levels=LEVELS),
}


def draws(kind, means, stds):
    """Gaussians [rows, K], as that kind of head would give them."""
    columns = {
        "value": [means],
        "gaussian": [means, 2 * np.log(stds)],
        "quantiles": [means + stds * norm.ppf(level) for level in LEVELS],
    }
    samples = np.stack(columns[kind], axis=2)
    return Draws(samples, samples[:, 0])


def summary(kind, means, stds, calibrator=None):
    return OUTPUT_KINDS[kind](draws(kind, means, stds), OUTPUTS[kind], np.empty(0), calibrator)


@pytest.mark.parametrize("kind", ["gaussian", "quantiles"])
def test_the_parts_add_up_to_the_variance_of_the_mixture(kind):
    means, stds = np.array([[1.0, 2.0, 6.0]]), np.array([[0.5, 3.0, 1.0]])
    drawn = np.random.default_rng(0).normal(means, stds, (200_000, 3))
    found = summary(kind, means, stds)
    assert found.prediction[0] == pytest.approx(drawn.mean(), abs=0.01)
    assert found.std[0] == pytest.approx(drawn.std(), abs=0.01)
    assert found.epistemic_std[0] == pytest.approx(means.std())
    levels = [0.01, 0.3, 0.99]
    expected = norm.ppf(levels, found.prediction, found.std)
    np.testing.assert_allclose(found.quantiles(levels)[0], expected)


@pytest.mark.parametrize(("kind", "factor"), [("value", 9), ("gaussian", 36), ("quantiles", 36)])
def test_calibration_finds_the_noise_beside_the_epistemic_part(kind, factor):
    random = np.random.default_rng(0)
    epistemic = random.uniform(0, 5, 20_000)
    raw = summary(kind, np.outer(epistemic, [-1, 1]), np.full((20_000, 2), 0.5))
    with catch_warnings(action="error"):
        calibrator = tune_noise(raw, random.normal(0, np.hypot(epistemic, 3))).calibrator
    assert calibrator[0] == pytest.approx(factor, rel=0.05)


def test_without_an_epistemic_part_the_noise_is_the_sample_variance():
    errors = np.random.default_rng(0).normal(0, 3, 20)
    errors -= errors.mean()
    calibrator = tune_noise(
        summary("value", np.zeros((20, 1)), np.ones((20, 1))), errors
    ).calibrator
    assert calibrator[0] == pytest.approx(errors.var(ddof=1), rel=1e-3)


def test_samples_that_spread_too_far_get_a_warning_and_leave_some_noise():
    raw = summary("value", np.tile([-2.0, 2.0], (50, 1)), np.ones((50, 2)))
    with pytest.warns(EdgeuqWarning, match="lower `dropout_rate`"):
        calibrator = tune_noise(raw, np.tile([-1.0, 1.0], 25)).calibrator
    variance = calibrator[0]  # the likelihood alone would make it 0
    total = 4 + variance
    assert 50 * (1 / total - 1 / total**2) == pytest.approx(1 / variance, rel=1e-3)


@pytest.mark.parametrize("rows", [19, 59], ids=["untuned", "tuned"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_intervals_cover_as_promised_when_the_model_is_wrong(kind, rows):
    """With 19 or 59 rows, the mean coverage is exactly 0.9."""
    random, covered = np.random.default_rng(1), []
    head = Head(sampler="none", output=OUTPUTS[kind], graphs=())
    for _ in range(300):
        means, stds = random.normal(size=(rows + 200, 1)), random.uniform(0.5, 2, (rows + 200, 1))
        targets = means[:, 0] + 3 * random.exponential(stds[:, 0] ** 2)
        known = draws(kind, means[:rows], stds[:rows])
        fit, _ = calibrate_draws(head, known, targets[:rows], ())
        new = summary(kind, means[rows:], stds[rows:], fit.calibrator if rows > 40 else None)
        bounds = new.covering(Regression().cover(fit, ScoreOptions(coverage=0.9), ()))
        covered.append((bounds["lower"] <= targets[rows:]) & (targets[rows:] <= bounds["upper"]))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.012)  # three standard errors


def test_skewed_quantiles_give_a_skewed_interval():
    samples = np.array([[[9.0, 10.0, 14.0]]])
    output = Output(kind="quantiles", width=3, levels=(0.05, 0.5, 0.95))
    found = OUTPUT_KINDS["quantiles"](Draws(samples, samples[:, 0]), output, np.empty(0))
    bounds = found.covering(Cover(2.0, "lac", False))
    assert (bounds["lower"][0], bounds["upper"][0]) == pytest.approx((8, 18))


@pytest.mark.parametrize("k", [2, 5, 400])
def test_normal_draws_have_exact_moments_and_independent_units(k):
    noise = Noise(input="noise", key="laplace", shape=(6,))
    first, *drawn = SAMPLERS["normal"].draws(noise, (6,), Sampling(k=k))
    assert len(drawn) == k and not first.any()
    np.testing.assert_allclose(np.mean(drawn, axis=0), 0, atol=1e-6)
    np.testing.assert_allclose(np.std(drawn, axis=0), 1, atol=1e-6)
    if k == 400:
        np.testing.assert_allclose(np.corrcoef(np.transpose(drawn)), np.eye(6), atol=0.15)
