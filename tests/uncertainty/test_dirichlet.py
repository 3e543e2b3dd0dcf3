import numpy as np
import pytest
from scipy.special import digamma

from edgeuq.tasks.classification.dirichlet import Dirichlet, digamma_excess
from edgeuq.uncertainty.distributions import entropy
from edgeuq.uncertainty.summary import Draws, Output


def summary(concentrations, calibrator=None):
    logs = np.log(np.array([concentrations], float))
    output = Output(kind="dirichlet", width=logs.shape[2])
    return Dirichlet(Draws(logs, logs[:, 0]), output, np.empty(0), calibrator)


def test_digamma_is_scipys():
    x = np.geomspace(1e-8, 1e4, 200)
    np.testing.assert_allclose(digamma_excess(x), digamma(x + 1) - np.log(x), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize(
    "members", [[[1, 1, 1]], [[0.1, 0.2, 0.3]], [[40, 3, 1]], [[9, 1, 2], [0.5, 6, 1]]]
)
def test_the_closed_forms_agree_with_sampling(members):
    random = np.random.default_rng(0)
    drawn = np.concatenate([random.dirichlet(each, 200_000) for each in members])
    total, expected = entropy(drawn.mean(axis=0)), entropy(drawn).mean()
    found = summary(members)
    np.testing.assert_allclose(found.probabilities[0], drawn.mean(axis=0), atol=3e-3)
    assert found.entropy[0] == pytest.approx(total, abs=3e-3)
    assert found.expected_entropy[0] == pytest.approx(expected, abs=3e-3)
    assert found.mutual_information[0] == pytest.approx(total - expected, abs=3e-3)


def test_sharp_rows_do_not_tie_at_zero():
    # The limit is (classes - 1) / (2 * precision).
    found = summary([[5e17, 3e17, 2e17]]).mutual_information[0]
    assert found == pytest.approx(1e-18, rel=1e-6, abs=0)


def test_a_calibrator_moves_the_mean_and_keeps_the_precision():
    cooled = summary([[16, 4, 1]], calibrator=np.array([[0], [0.5]]))
    assert cooled.mutual_information == pytest.approx(summary([[12, 6, 3]]).mutual_information)
