import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.tasks.classification.results import SET_RULES, Logits, aps_scores, lac_scores
from edgeuq.uncertainty.conformal import Cover, class_limits, conformal_limit
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.summary import Draws, Output


def of_truth(scores, truth):
    return scores[np.arange(len(truth)), truth]


def miscalibrated(rng, rows):
    """Probabilities from a model that is overconfident and neglects the last class."""
    logits = rng.normal(size=(rows, 4))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return softmax(3 * logits - [0, 0, 0, 4]), truth


@pytest.mark.parametrize("rule", SET_RULES)
def test_coverage_is_exactly_the_rank_over_n_plus_one(rule):
    probabilities, truth = miscalibrated(np.random.default_rng(0), 4000 * 50)
    trials = of_truth(SET_RULES[rule](probabilities), truth).reshape(4000, 50)
    covered = [(scores[25:] <= conformal_limit(scores[:25], 0.9)).mean() for scores in trials]
    # One rank either way would move this by 0.038.
    assert np.mean(covered) == pytest.approx(24 / 26, abs=0.004)


def test_per_class_limits_cover_the_class_that_one_limit_neglects():
    rng = np.random.default_rng(1)
    pooled, separate = [], []
    for _ in range(300):
        probabilities, truth = miscalibrated(rng, 400)
        scores = of_truth(lac_scores(probabilities), truth)
        limits = class_limits(scores[:200], truth[:200], 4, 0.9)
        new = [scores[200:][truth[200:] == label] for label in range(4)]
        pooled.append((new[3] <= conformal_limit(scores[:200], 0.9)).mean())
        separate.append([(new[label] <= limits[label]).mean() for label in range(4)])
    assert np.mean(pooled) < 0.8
    assert np.mean(separate, axis=0) == pytest.approx([0.91] * 4, abs=0.012)


def test_18_rows_are_refused_for_95_percent_and_19_suffice():
    with pytest.raises(EdgeuqError, match=r"needs 19 .* there are 18"):
        conformal_limit(np.arange(18.0), 0.95)
    assert conformal_limit(np.arange(19.0), 0.95) == pytest.approx(18, 2e-5)


def test_the_rank_is_not_pushed_up_by_rounding():
    assert conformal_limit(np.arange(1.0, 100), 0.55) == pytest.approx(55, 2e-5)


def test_a_uniform_row_after_confident_ones_has_an_empty_set_unless_the_top_is_kept():
    limit = conformal_limit(np.full(50, 0.01), 0.9)
    logits = np.array([[[0, 0, 0]], [[0, 9, 0]]], np.float32)
    summary = Logits(Draws(logits, logits[:, 0]), Output(kind="logits", width=3), np.arange(3))
    assert summary.covering(Cover(limit, "lac", False))["set"].tolist() == [[0, 0, 0], [0, 1, 0]]
    assert summary.covering(Cover(limit, "lac", True))["set"].tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize("rule", SET_RULES.values())
def test_certain_rows_give_one_class_if_right_and_all_if_often_wrong(rule):
    scores = rule(np.tile([1.0, 0, 0], (40, 1)))
    right, half_wrong = np.zeros(40, int), np.arange(40) % 2
    assert (scores[0] <= conformal_limit(of_truth(scores, right), 0.9)).tolist() == [1, 0, 0]
    assert (scores[0] <= conformal_limit(of_truth(scores, half_wrong), 0.9)).tolist() == [1, 1, 1]


def test_aps_treats_tied_classes_alike():
    scores = aps_scores(np.array([[0.2, 0.5, 0.1, 0.2], [0.25] * 4]))
    assert scores == pytest.approx(np.array([[0.5, 0, 0.9, 0.5], [0] * 4]))


def test_a_class_without_rows_is_in_every_set_and_a_warning_says_so():
    scores, truth = np.arange(40) / 100, np.arange(40) % 2
    with pytest.warns(EdgeuqWarning, match="1 of 3 classes"):
        assert class_limits(scores, truth, 3, 0.9) == pytest.approx([0.36, 0.37, np.inf], 2e-5)
    with pytest.raises(EdgeuqError, match="needs 99 rows of a class"):
        class_limits(scores, truth, 3, 0.99)


@pytest.mark.parametrize("coverage", [0.8, 0.9, 0.95])
@pytest.mark.parametrize("rule", SET_RULES)
def test_sets_agree_with_mapie(rule, coverage):
    x, y = make_classification(1500, n_informative=8, n_classes=5, random_state=0)
    model = LogisticRegression().fit(x[:500], y[:500])
    mapie = SplitConformalClassifier(model, coverage, rule, random_state=0)
    mapie.conformalize(x[500:1000], y[500:1000])
    expected = mapie.predict_set(x[1000:])[1][:, :, 0]

    probabilities = model.predict_proba(x[500:1000])
    scores = of_truth(SET_RULES[rule](probabilities), y[500:1000])
    if rule == "aps":  # MAPIE adds a random share of the true class's own probability
        randomised = mapie._mapie_classifier.conformity_scores_.ravel()
        share = (randomised - scores) / of_truth(probabilities, y[500:1000])
        assert 0 <= share.min() < 0.01 and 0.99 < share.max() <= 1
        scores = randomised
    sets = SET_RULES[rule](model.predict_proba(x[1000:])) <= conformal_limit(scores, coverage)
    assert np.array_equal(sets, expected)
