import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import edgeuq
from edgeuq import EdgeuqWarning
from edgeuq.backports import catch_warnings
from edgeuq.calibration import calibrate
from edgeuq.tasks.classification.biases import fit_biases, tune_biases
from tests.decisions.machines import readings


def test_a_model_with_class_weights_gets_the_true_share_of_its_rare_class(detector_bundle, copy_of):
    validation, (rows, truth) = readings(6000, 1, faulty=0.03), readings(30_000, 2, faulty=0.03)
    calibrate(validation, bundle := copy_of(detector_bundle), method="softmax", calibrator="bias")
    model = edgeuq.load(bundle)
    raw, scores = model.score(rows, raw=True), model.score(rows)
    assert raw.probabilities[:, 1].mean() > 0.15
    assert scores.probabilities[:, 1].mean() == pytest.approx(0.03, rel=0.2)

    known, new = (np.diff(each.samples[:, 0]) for each in (model.score(validation[0]), raw))
    expected = LogisticRegression(C=1e6).fit(known, validation[1]).predict_proba(new)
    nll = log_loss(truth, scores.probabilities)
    assert nll == pytest.approx(log_loss(truth, expected), abs=0.002)


def test_auto_advises_biases_with_both_figures_and_never_takes_them(detector_bundle, copy_of):
    bundle, (rows, truth) = copy_of(detector_bundle), readings(2000, 1)
    with pytest.warns(EdgeuqWarning, match='calibrator="bias" would bring') as caught:
        (auto,) = calibrate((rows, truth), bundle, method="softmax")
    model = edgeuq.load(bundle)
    assert np.array_equal(model.score(rows).prediction, model.score(rows, raw=True).prediction)

    (biased,) = calibrate((rows, truth), bundle, method="softmax", calibrator="bias")
    assert auto.nll_with_bias == biased.after["NLL"] < auto.after["NLL"] * 0.7
    assert f"{auto.after['NLL']:.3f} to {biased.after['NLL']:.3f}" in str(caught[0].message)


def test_auto_is_silent_where_the_classes_are_as_the_model_expects(detector_bundle, copy_of):
    with catch_warnings(action="error", category=EdgeuqWarning):
        fits = calibrate(readings(2000, 1, faulty=0.5), copy_of(detector_bundle))
    assert [fit.nll_with_bias for fit in fits] == [None, None]


@pytest.mark.parametrize("k", [1, 4])
def test_the_fit_reaches_the_optimum_that_scipy_finds(k):
    rng = np.random.default_rng(0)
    true = rng.normal(0, 2, (400, 1, 5))
    labels = (true[:, 0] + rng.gumbel(size=(400, 5))).argmax(axis=1)
    logits = 3 * (true + rng.normal(0, 0.5, (400, k, 5)) + [2, 0, 0, -1, 0])

    def loss(fit):
        chances = softmax(logits * fit[0] + fit[1:], axis=2).mean(axis=1)
        return log_loss(labels, chances, normalize=False) + fit[1:] @ fit[1:]

    start = np.append(1.0, np.zeros(5))
    assert fit_biases(logits, labels, start, 2.0) == pytest.approx(
        minimize(loss, start).x, abs=5e-3
    )


def test_many_classes_with_few_rows_are_hardly_moved():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (200, 1, 100))
    fit, _ = tune_biases(2 * logits, (logits[:, 0] + rng.gumbel(size=(200, 100))).argmax(axis=1))
    assert fit[0] == pytest.approx(0.5, rel=0.2) and np.abs(fit[1:]).max() < 0.4


def test_rows_that_are_all_right_stop_at_the_bound_with_a_warning():
    labels = np.arange(60) % 3
    with pytest.warns(EdgeuqWarning, match="nearly all right"):
        fit, _ = tune_biases(np.eye(3)[labels, None] * 0.1, labels)
    assert fit == pytest.approx([20, 0, 0, 0], abs=1e-3)
