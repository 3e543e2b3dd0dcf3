import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import edgeuq
from edgeuq.bench import compare, evaluate
from tests.blobs import blobs

ROWS, CLASSES = blobs(305, 5)


def test_figures_agree_with_scikit_learn(mlp_bundle):
    scores = edgeuq.load(mlp_bundle).score(ROWS, method="mc")
    quality = evaluate(scores, CLASSES, "mutual-information")
    predicted = scores.probabilities.argmax(axis=1)
    kept = np.argsort(scores.mutual_information)[: 305 - 91]
    expected = {
        "error_auroc": roc_auc_score(predicted != CLASSES, scores.mutual_information),
        "holdout_accuracy_30": np.mean(predicted[kept] == CLASSES[kept]),
        "holdout_macro_f1_30": f1_score(CLASSES[kept], predicted[kept], average="macro"),
    }
    assert list(quality.measures) == ["mutual_information"]
    for name, value in expected.items():
        found = quality.measures["mutual_information"].metrics[name]
        assert found.value == pytest.approx(value)
        assert found.low < value < found.high
    assert quality.metrics["nll"].value == pytest.approx(log_loss(CLASSES, scores.probabilities))


def test_a_comparison_is_paired(mlp_bundle):
    model = edgeuq.load(mlp_bundle)
    noisy, plain = model.score(ROWS, method="mc", k=2), model.score(ROWS)
    own, other = (-np.log(each.probabilities[np.arange(305), CLASSES]) for each in (noisy, plain))
    low, high = stats.ttest_rel(own, other).confidence_interval()
    found = compare(noisy, plain, CLASSES)["nll"]
    assert found.value == pytest.approx(np.mean(own - other), abs=1e-6)
    assert (found.low, found.high) == pytest.approx((low, high), abs=0.15 * (high - low))
    same = compare(plain, plain, CLASSES)["error_auroc"]
    assert (same.low, same.high) == (0, 0)


def test_mistakes_are_explained(mlp_bundle):
    model = edgeuq.load(mlp_bundle)
    with pytest.raises(edgeuq.EdgeuqError, match="no measure dropout_entropy"):
        evaluate(model.score(ROWS), CLASSES, "dropout-entropy")
    with pytest.raises(edgeuq.EdgeuqError, match="differ in their rows"):
        compare(model.score(ROWS), model.score(ROWS[:9]), CLASSES)
