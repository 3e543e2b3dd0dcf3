import itertools
import math

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

from edgeuq.tasks.classification.metrics import accuracy
from edgeuq.uncertainty import metrics

TIED = np.array([0.0, 0.5, 0.5, 0.5, 0.9, 0.9])
WRONG = np.array([False, True, False, False, True, False])


@pytest.mark.parametrize("decimals", [0, 1, 9])
@pytest.mark.parametrize("rows", [333, 400])
def test_roc_figures_agree_with_scikit_learn(decimals, rows):
    random = np.random.default_rng(0)
    flagged = np.arange(rows) % 4 == 0
    uncertainty = (random.normal(size=rows) + flagged).round(decimals)
    assert metrics.auroc(uncertainty, flagged) == pytest.approx(roc_auc_score(flagged, uncertainty))
    false_rate, true_rate, _ = roc_curve(flagged, uncertainty, drop_intermediate=False)
    assert metrics.fpr_at_95_tpr(uncertainty, flagged) == pytest.approx(
        false_rate[np.argmax(true_rate >= 0.95)]
    )


@pytest.mark.parametrize("flag", [False, True])
def test_roc_figures_need_both_kinds_of_row(flag):
    assert math.isnan(metrics.auroc(TIED, np.full(6, flag)))
    assert math.isnan(metrics.fpr_at_95_tpr(TIED, np.full(6, flag)))


def risks_averaged_over_every_file_order():
    orders = [sorted(order, key=TIED.__getitem__) for order in itertools.permutations(range(6))]
    return (WRONG[orders].cumsum(axis=1) / np.arange(1, 7)).mean(axis=0)


def test_risk_coverage_is_the_mean_over_every_file_order():
    expected = risks_averaged_over_every_file_order()
    np.testing.assert_allclose(metrics.risk_coverage(TIED, WRONG), expected)


@pytest.mark.parametrize(("percent", "kept"), [(0, 6), (10, 6), (20, 5), (40, 4), (50, 3)])
def test_holdout_is_the_mean_over_every_file_order(percent, kept):
    weights = metrics.holdout_weights(TIED, percent)
    assert weights.sum() == pytest.approx(kept)
    assert accuracy(WRONG, np.zeros(6), weights) == pytest.approx(
        1 - risks_averaged_over_every_file_order()[kept - 1]
    )
