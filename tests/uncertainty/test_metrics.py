import numpy as np
import pytest
from sklearn import calibration
from sklearn import metrics as reference

from edgeuq.tasks.classification.metrics import (
    accuracy,
    brier_losses,
    macro_f1,
)
from edgeuq.tasks.regression.metrics import root_mean_squared_error
from edgeuq.uncertainty.metrics import confidence_bins, reliability
from tests.metrics import ece, negative_log_likelihood


@pytest.fixture(params=[2, 7])
def predictions(request):
    """Overconfident probabilities, and labels drawn from the true ones."""
    random = np.random.default_rng(request.param)
    true = random.dirichlet(np.ones(request.param), 600)
    labels = (true.cumsum(axis=1) < random.random((600, 1))).sum(axis=1)
    return true**2 / (true**2).sum(axis=1, keepdims=True), labels


def test_metrics_agree_with_scikit_learn(predictions):
    probabilities, labels = predictions
    predicted = probabilities.argmax(axis=1)
    assert negative_log_likelihood(probabilities, labels) == pytest.approx(
        reference.log_loss(labels, probabilities)
    )
    assert brier_losses(probabilities, labels).mean() == pytest.approx(
        reference.brier_score_loss(labels, probabilities, scale_by_half=False)
    )
    for weights in (None, np.random.default_rng(0).random(len(labels))):
        assert accuracy(predicted, labels, weights) == pytest.approx(
            reference.accuracy_score(labels, predicted, sample_weight=weights)
        )
        assert macro_f1(predicted, labels, weights) == pytest.approx(
            reference.f1_score(labels, predicted, average="macro", sample_weight=weights)
        )
    assert root_mean_squared_error(probabilities[:, 0], labels) == pytest.approx(
        reference.root_mean_squared_error(labels, probabilities[:, 0])
    )


def test_ece_agrees_with_torchmetrics(predictions):
    import torch
    from torchmetrics.functional.classification import multiclass_calibration_error

    probabilities, labels = predictions
    expected = multiclass_calibration_error(
        torch.tensor(probabilities), torch.tensor(labels), probabilities.shape[1], n_bins=15
    )
    assert ece(probabilities, labels) == pytest.approx(float(expected), abs=1e-6)


def test_bins_agree_with_scikit_learn(predictions):
    probabilities, labels = predictions
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    right, claimed = calibration.calibration_curve(correct, confidence, n_bins=15)
    rows, *means = reliability(confidence, correct)
    np.testing.assert_allclose(means, [claimed, right])
    assert rows.sum() == len(labels)
    right, claimed = calibration.calibration_curve(
        correct, confidence, n_bins=15, strategy="quantile"
    )
    assert ece(probabilities, labels, equal_mass=True) == pytest.approx(abs(right - claimed).mean())


def test_a_confidence_of_one_lies_in_the_last_bin():
    assert ece(np.array([[0.95, 0.05], [1.0, 0.0]]), np.array([0, 1])) == pytest.approx(0.475)


def test_ece_is_about_the_top_label_not_the_positive_class():
    assert ece(np.array([[0.75, 0.25], [0.25, 0.75]]), np.array([1, 1])) == pytest.approx(0.25)


def test_half_precision_rows_are_counted_exactly():
    probabilities = np.tile(np.array([0.75, 0.25], np.float16), (5000, 1))
    assert ece(probabilities, (np.arange(5000) < 2500).astype(int)) == 0.25


def test_bins_are_closed_on_the_right_with_zero_in_the_first():
    assert confidence_bins(np.arange(16) / 15).tolist() == [0, *range(15)]


def test_equal_confidences_share_an_equal_mass_bin():
    labels = np.repeat([0, 1], [75, 25])
    assert ece(np.tile([0.75, 0.25], (100, 1)), labels, equal_mass=True) == 0


def test_macro_f1_leaves_out_classes_that_never_occur():
    assert macro_f1(np.array([0, 5]), np.array([0, 5])) == 1


def test_an_impossible_label_has_a_finite_loss():
    assert 700 < negative_log_likelihood(np.array([[1.0, 0.0]]), np.array([1])) < 710
