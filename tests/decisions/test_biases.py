import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import edgeuq
from edgeuq import EdgeuqWarning
from edgeuq.bench import evaluate
from edgeuq.calibration import calibrate
from edgeuq.monitor import Monitor
from edgeuq.pack import pack
from edgeuq.tasks.classification.biases import fit_biases
from edgeuq.tasks.classification.tuning import tune
from tests.backports import catch_warnings
from tests.decisions.machines import readings
from tests.pack.reader import assert_same_fields, run_packed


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


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_auto_corrects_the_probabilities_and_keeps_every_prediction(
    method, detector_bundle, copy_of, tmp_path
):
    bundle, (rows, truth) = copy_of(detector_bundle), readings(5000, 2)
    (auto,) = calibrate(readings(3000, 1), bundle, method=method)
    assert auto.nll_with_bias == auto.after["NLL"] < auto.before["NLL"] * 0.7
    options = {"method": method, "max_error": 0.02, "max_miss": {"fault": 0.1}}
    options |= {"coverage": 0.8, "keep_top": True}
    model = edgeuq.load(bundle)
    scores, raw = model.score(rows, **options), model.score(rows, method=method, raw=True)
    assert np.array_equal(scores.prediction, raw.prediction)
    assert scores.probabilities[:, 1].mean() == pytest.approx(0.1, rel=0.1)

    predicted = np.arange(5000), (scores.prediction == "fault").astype(int)
    assert np.array_equal(scores.confidence, scores.probabilities[predicted])
    assert (scores.confidence < 0.4).any() and scores.set[predicted].all()
    assert scores.least_confidence == pytest.approx(1 - scores.confidence)
    accuracy = evaluate(scores, truth, ()).metrics["accuracy"].value
    assert (
        accuracy == np.mean(predicted[1] == truth) == pytest.approx(scores.confidence.mean(), 0.02)
    )
    assert Monitor(bundle, **options).update(scores) == []
    packed = pack(tmp_path / "packed.onnx", bundle, **options)
    assert_same_fields(run_packed(packed.path, rows), scores, 1e-3)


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
        return (
            log_loss(labels, chances, normalize=False) + fit[1:] @ fit[1:] + np.log(fit[0]) ** 2 / 2
        )

    start = np.append(1.0, np.zeros(5))
    assert fit_biases(logits, labels, start, 2.0) == pytest.approx(
        minimize(loss, start, bounds=[(0.05, 1)] + [(None, None)] * 5).x, abs=5e-3
    )


def test_many_classes_with_few_rows_are_hardly_moved():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (200, 1, 100))
    labels = (logits[:, 0] + rng.gumbel(size=(200, 100))).argmax(axis=1)
    fit = tune(2 * logits, labels, "bias", np.arange(200)).calibrator
    assert fit[0] == pytest.approx(0.5, rel=0.2) and np.abs(fit[1:]).max() < 0.4
