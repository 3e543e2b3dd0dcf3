import numpy as np
from scipy import special, stats

from edgeuq.tasks.classification.results import Logits
from edgeuq.uncertainty.summary import Draws, Output


def summary(samples, noise_free=None):
    samples = np.asarray(samples, np.float32)
    draws = Draws(samples, samples[:, 0] if noise_free is None else noise_free)
    return Logits(draws, Output(kind="logits", width=samples.shape[2]), np.array(list("abcde")))


def test_every_measure_equals_its_definition():
    rng = np.random.default_rng(0)
    logits = (3 * rng.standard_normal((50, 9, 5))).astype(np.float32).astype(float)
    plain = rng.standard_normal((50, 5))
    found, each = summary(logits, plain), special.softmax(logits, axis=2)
    mean = each.mean(axis=1)
    votes = np.eye(5)[logits.argmax(axis=2)].sum(axis=1)
    expected = {
        "probabilities": mean,
        "least_confidence": 1 - mean.max(axis=1),
        "entropy": stats.entropy(mean, axis=1),
        "expected_entropy": stats.entropy(each, axis=2).mean(axis=1),
        "mutual_information": stats.entropy(each, mean[:, None], axis=2).mean(axis=1),
        "dropout_entropy": stats.entropy(votes, axis=1),
        "pl_variance": -plain.var(axis=1),
        "energy": -special.logsumexp(logits, axis=2).mean(axis=1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(found, name), values, atol=1e-9, err_msg=name)


def test_confident_rows_do_not_tie_at_zero():
    gaps = np.array([40.0, 50, 300])
    found = summary([[[gap, 0]] for gap in gaps])
    np.testing.assert_allclose(np.log(found.least_confidence), -gaps)


def test_huge_logits_give_finite_measures():
    found = summary([[[3e38, -3e38], [3e38, 0]]])
    assert found.probabilities.tolist() == [[1, 0]]
    assert (found.entropy[0], found.mutual_information[0], found.dropout_entropy[0]) == (0, 0, 0)
