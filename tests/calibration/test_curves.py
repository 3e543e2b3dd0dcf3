import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from edgeuq.tasks.classification.biases import apply_biases
from edgeuq.tasks.classification.curves import apply_curve, fit_curve
from edgeuq.tasks.classification.tuning import tune
from edgeuq.uncertainty.distributions import softmax
from tests.metrics import negative_log_likelihood


def calibrated(rows, classes=4, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2, (rows, 1, classes))
    return logits, (logits[:, 0] + rng.gumbel(size=(rows, classes))).argmax(axis=1)


def nll(logits, labels):
    return negative_log_likelihood(softmax(logits).mean(axis=1), labels)


def tune_curve(logits, labels, family="auto"):
    return tune(logits, labels, family, np.arange(len(labels)))[:2]


@pytest.mark.parametrize("scale", [5, 1, 0.2])
def test_the_temperature_undoes_a_scale(scale):
    logits, labels = calibrated(4000)
    assert 1 / fit_curve(logits * scale, labels, 1)[1, 0] == pytest.approx(scale, rel=0.05)


def test_the_temperature_applies_to_each_sample_before_averaging():
    logits, labels = calibrated(500)
    samples = 3 * logits + np.random.default_rng(1).normal(0, 4, (500, 10, 4))
    best = minimize_scalar(
        lambda t: 500 * nll(samples / t, labels) + np.log(t) ** 2 / 2, bounds=(1, 20)
    )
    assert 1 / fit_curve(samples, labels, 1)[1, 0] == pytest.approx(best.x, rel=1e-3)


def test_few_rows_with_few_mistakes_never_spoil_a_calibrated_model():
    def sure(rows, seed):
        rng = np.random.default_rng(seed)
        leads = rng.normal(4, 1, rows)
        logits = np.column_stack([0 * leads, leads])[:, None]
        return logits, (rng.logistic(size=rows) < leads).astype(int)

    new, truth = sure(20_000, 99)
    curves = [tune_curve(*sure(100, seed))[0] for seed in range(60)]
    losses = [nll(apply_curve(new, curve), truth) for curve in curves if curve is not None]
    assert max(losses) < 1.35 * nll(new, truth)


def test_a_curve_is_chosen_for_saturated_logits_and_beats_a_temperature_on_new_rows():
    logits, labels = calibrated(6000, classes=2)
    saturated = 8 * np.tanh((logits - logits[:, :, :1]) / 3)
    curve, name = tune_curve(saturated[:2000], labels[:2000])
    temperature = fit_curve(saturated[:2000], labels[:2000], 1)
    bent, straight, ideal = (
        nll(new, labels[2000:])
        for new in (
            *(apply_curve(saturated[2000:], c) for c in (curve, temperature)),
            logits[2000:],
        )
    )
    assert name.startswith("curve")
    assert np.array_equal(
        tune_curve(saturated[:2000], labels[:2000], "temperature")[0], temperature
    )
    assert bent - ideal < (straight - ideal) / 2


@pytest.mark.parametrize(("scale", "truth"), [(2, "temperature"), (1, "none")])
def test_the_true_calibrator_is_usually_chosen(scale, truth):
    files = (calibrated(400, seed=seed) for seed in range(12))
    names = [tune_curve(scale * logits, labels)[1] for logits, labels in files]
    assert sum(name.startswith(truth) and "bias" not in name for name in names) >= 11


def test_a_curve_keeps_the_order_of_the_classes():
    logits = calibrated(300, classes=9)[0]
    curve = np.array([[0, 1, 2.5], [20, 0.05, 3]])
    assert np.array_equal(apply_curve(logits, curve).argsort(), logits.argsort())
    assert apply_curve(np.array([5.0, 4, 3, 1.5]), curve) == pytest.approx(
        [0, -20, -20.05, -23.075]
    )


def test_samples_are_not_sharpened_into_votes():
    def rows(count, unanimous_mistakes, rng):
        """Class 0 is true. Doubtful rows have samples on both sides."""
        leads = np.where(np.arange(count) % 20, 6.0, 0.5)
        leads[1 : 1 + unanimous_mistakes] = -4
        drawn = leads[:, None] + rng.normal(0, 1, (count, 20)) * np.where(leads > 1, 2, 1)[:, None]
        return np.stack([drawn, np.zeros_like(drawn)], axis=2), np.zeros(count, int)

    rng = np.random.default_rng(0)
    curve, _ = tune_curve(*rows(400, 0, rng), "temperature")
    logits, labels = rows(4000, 10, rng)
    slopes = (curve, np.array([[0], [20]]))
    found, votes = (nll(apply_curve(logits, each), labels) for each in slopes)
    assert curve[1, 0] < 3 and found < votes / 2
    with_biases, _ = tune_curve(*rows(400, 0, rng), "bias")
    assert with_biases[0] < 3 and nll(apply_biases(logits, with_biases), labels) < votes / 2
