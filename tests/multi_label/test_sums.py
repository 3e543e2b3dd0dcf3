"""The multi-label fields, calibrator and sets, against closed forms, references and simulation."""

import contextlib
from fractions import Fraction

import numpy as np
import pytest
from mapie.risk_control import MultiLabelClassificationController
from scipy.special import entr, expit
from sklearn.linear_model import LogisticRegression

from edgeuq import OptionError, RowError
from edgeuq.bundle import Head
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.pack.tasks.summary import FLOOR
from edgeuq.tasks.multi_label import MultiLabel
from edgeuq.tasks.multi_label.labels import read_label_lists
from edgeuq.tasks.multi_label.metrics import recalls
from edgeuq.tasks.multi_label.results import LabelLogits
from edgeuq.tasks.multi_label.scaling import tune_scales
from edgeuq.uncertainty.conformal import recall_limit
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.summary import Draws, Output
from tests.fitting import calibrate_draws
from tests.pack.test_fields import both, logits

LABELS = tuple("abcdef")
HEAD = Head(sampler="none", output=Output(kind="multi-label", width=6), graphs=())
MEASURES = LabelLogits.measures(HEAD.output, True, True)
CALIBRATOR = np.array([[0.5, 1, 2, 0.3, 1.5], [0, -1, 0.5, 0, 0]])


def summary_of(samples, calibrator=None):
    return LabelLogits(Draws(samples, samples[:, 0]), HEAD.output, np.array(LABELS), calibrator)


def overconfident(rng, rows, centre=-2.0, spread=2.0):
    true = rng.normal(centre, spread, (rows, 6))
    return Draws(2 * true[:, None], 2 * true), rng.random(true.shape) < expit(true)


def test_the_fields_follow_their_definitions():
    samples = logits()
    found, each = summary_of(samples), expit(samples)
    mean, votes = each.mean(axis=1), (samples > 0).mean(axis=1)

    def entropy(p):
        return (entr(p) + entr(1 - p)).sum(axis=-1)

    expected = {
        "probabilities": mean,
        "confidence": np.maximum(mean, 1 - mean).prod(axis=1),
        "least_confidence": 1 - np.maximum(mean, 1 - mean).prod(axis=1),
        "entropy": entropy(mean),
        "expected_entropy": entropy(each).mean(axis=1),
        "mutual_information": entropy(mean) - entropy(each).mean(axis=1),
        "dropout_entropy": entropy(votes),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(getattr(found, name), values, 1e-8, 1e-12, err_msg=name)
    assert np.array_equal(found.prediction, mean > 0.5)


def test_a_scale_changes_no_prediction_even_where_the_samples_disagree():
    samples = logits(rows=3000, noise=4)
    scales = np.array([[0.05, 0.3, 1, 4, 20], np.zeros(5)])
    assert np.array_equal(summary_of(samples, scales).prediction, summary_of(samples).prediction)


@pytest.mark.parametrize("calibrator", [None, CALIBRATOR])
@pytest.mark.parametrize("k", [1, 7])
def test_the_packed_fields_keep_their_relative_precision(calibrator, k):
    names = ("prediction", "probabilities", "confidence", *MEASURES)
    samples, limits = logits(k=k, largest=25), np.array([0.5, 2, np.inf, -1, 0])
    found, expected = both("multi-label", samples, calibrator, names, (limits, "lac", True))
    for name, values in expected.items():
        np.testing.assert_allclose(found[name] * 1.0, values * 1.0, 3e-4, 1e-14, err_msg=name)


def test_confident_rows_never_tie_in_a_pack():
    samples = np.geomspace(5, 5000, 300)[:, None, None] * np.array([[1, -2, 3], [1.1, -2, 2]])
    found, _ = both("multi-label", samples, None, MEASURES[:3])
    for name, values in found.items():
        assert (np.diff(values) < 0).all() and 0 < values[-1] < FLOOR, name


def test_common_labels_get_their_own_fit_and_a_rare_one_stays_near_the_shared():
    rng = np.random.default_rng(0)
    true = rng.normal([0, 0, -1, -12], [2, 2, 2, 1], (6000, 4))
    truth = rng.random(true.shape) < expit(true)
    given = true / [0.4, 1.6, 0.8, 0.8] + [0, 0, 1, 0]
    groups = np.arange(len(truth))
    scales, biases = tune_scales(given, truth, "bias", groups).calibrator
    for label in range(3):
        reference = LogisticRegression(C=1e9).fit(given[:, [label]], truth[:, label])
        assert scales[label] == pytest.approx(reference.coef_.item(), rel=0.05)
        assert biases[label] == pytest.approx(reference.intercept_.item(), abs=0.05)
    shared, none = tune_scales(given, truth, "temperature", groups).calibrator
    pooled = LogisticRegression(C=1e9, fit_intercept=False).fit(given.reshape(-1, 1), truth.ravel())
    assert shared == pytest.approx(pooled.coef_.item(), rel=1e-3) and not none.any()
    assert tune_scales(given, truth, "auto", groups).biased
    scales, none = tune_scales(given - [0, 0, 1, 0], truth, "auto", groups).calibrator
    # With no true row, its likelihood alone would take the rare label's scale to the bound.
    assert not truth[:, 3].any() and scales[3] < 1.5 * shared[3] and not none.any()


def test_rows_that_are_all_right_hardly_sharpen_a_sure_model():
    given = np.random.default_rng(0).choice([-5.0, 5], (100, 3))
    assert tune_scales(given, given > 0, "auto", np.arange(100)).calibrator[0].max() < 2


# Where the bound is met exactly, MAPIE goes by its rounding. These levels are never met so.
@pytest.mark.parametrize("coverage", [0.7013, 0.9013])
def test_the_threshold_is_mapies(coverage):
    draws, truth = overconfident(np.random.default_rng(1), 1200)
    fit, _ = calibrate_draws(HEAD, draws, truth, LABELS, calibrator="temperature")
    rows = np.flatnonzero(truth.any(axis=1))
    chances, step = summary_of(draws.samples, fit.calibrator).probabilities[rows], 0.005
    reference = MultiLabelClassificationController(
        predict_function=lambda at: chances[at[:, 0]],
        target_level=coverage,
        predict_params=np.arange(0, 0.5, step),
    ).calibrate(np.arange(len(rows))[:, None], truth[rows].astype(int))
    limit = MultiLabel().cover(fit, ScoreOptions(coverage=coverage), LABELS).limits
    assert 0 <= expit(-limit) - reference.best_predict_param.item() <= step


@pytest.mark.parametrize(("centre", "rows", "unlabelled"), [(-2, 160, 0.22), (-5, 1000, 0.9)])
def test_both_guarantees_hold_by_simulation(centre, rows, unlabelled):
    rng, spread = np.random.default_rng(0), 2.0 if centre == -2 else 1.4
    new, new_truth = overconfident(rng, 20_000 if unlabelled > 0.5 else 3000, centre, spread)
    assert (~new_truth.any(axis=1)).mean() == pytest.approx(unlabelled, abs=0.02)
    new_logits, held, errors = new.samples[:, 0], [], []
    for _ in range(100):
        fit, _ = calibrate_draws(
            HEAD, *overconfident(rng, rows, centre, spread), LABELS, calibrator="temperature"
        )
        cover = MultiLabel().cover(fit, ScoreOptions(coverage=0.9), LABELS)
        has_label = new_truth.any(axis=1)
        sets = summary_of(new_logits[has_label, None], fit.calibrator).covering(cover)["set"]
        held.append(recalls(sets, new_truth[has_label]).mean())
        with contextlib.suppress(OptionError):  # a refusal promises nothing
            limit = 0.07 if unlabelled > 0.5 else 0.6
            summary = summary_of(new.samples[:3000], fit.calibrator)
            accepted = summary.least_confidence <= fit.deferral_threshold("least_confidence", limit)
            errors.append(summary.mistakes(new_truth[:3000])[accepted].mean() > limit)
    assert 0.895 < np.mean(held) < 0.925
    assert len(errors) > 30 and sum(errors) <= 15


@pytest.mark.parametrize("seed", range(20))
def test_the_limit_is_the_least_that_meets_the_bound(seed):
    rng = np.random.default_rng(seed)
    scores, is_label = rng.integers(30, size=(40, 3)), rng.random((40, 3)) < 0.4
    has = is_label.any(axis=1)

    def meets(limit):
        missed = ((scores > limit) & is_label).sum(axis=1)[has]
        loss = sum(map(Fraction, missed.tolist(), is_label.sum(axis=1)[has].tolist()))
        return (loss + 1) / (int(has.sum()) + 1) <= Fraction(1, 4)

    assert 0 < recall_limit(scores, is_label, 0.75) - min(filter(meets, range(30))) < 1


def test_each_label_can_have_its_own_coverage():
    rng = np.random.default_rng(2)
    centres = np.array([0, 0, -1, -2, -3, -4])
    fit, _ = calibrate_draws(HEAD, *overconfident(rng, 12_000, centres), LABELS, per_class=True)
    new, truth = overconfident(rng, 20_000, centres)
    cover = MultiLabel().cover(fit, ScoreOptions(coverage=0.8), LABELS)
    sets = summary_of(new.samples, fit.calibrator).covering(cover)["set"]
    assert (sets & truth).sum(axis=0) / truth.sum(axis=0) == pytest.approx(0.8, abs=0.05)


def test_too_few_labelled_rows_are_refused_however_many_have_no_label():
    draws, truth = overconfident(np.random.default_rng(0), 400)
    truth[10:] = False
    fit, _ = calibrate_draws(HEAD, draws, truth, LABELS)
    with pytest.raises(OptionError, match="needs 19 calibration rows that have"):
        MultiLabel().cover(fit, ScoreOptions(coverage=0.95), LABELS)


@pytest.mark.filterwarnings("ignore:.*read in that order")
@pytest.mark.parametrize(
    ("header", "features", "labels"), [("a,b", ("a", "b"), ("a", "b")), ("0,1", (), ("0", "1"))]
)
def test_features_are_never_taken_for_columns_of_labels(header, features, labels, tmp_path):
    (path := tmp_path / "rows.csv").write_text(f"{header},labels\n1,0,{labels[1]}\n1,1,\n")
    rows = read_all(path, NumberReader((2,), features), several=labels)
    assert rows.inputs.tolist() == [[1, 0], [1, 1]] and rows.labels == [labels[1], ""]


NAMES = ("hot", "worn out", "a;b")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *((cell, [0, 0, 0]) for cell in ("", "[]", ";", "[0, 0, 0]", '{"hot": "", "a;b": 0}')),
        *(
            (cell, [1, 1, 0])
            for cell in ("hot;worn out", " Worn_Out ; HOT;", "0;1", "[1, 0]", "1;1;0")
        ),
        *(
            (cell, [1, 1, 0])
            for cell in ('["hot", "worn out"]', "['hot', 'worn out']", "['hot' 'worn out']")
        ),
        *(
            (cell, [0, 0, 1])
            for cell in ("a;b", "2", '["a;b"]', "('a;b',)", "[false, false, true]")
        ),
        *((str(each), [1, 0, 1]) for each in (np.array([0, 2]), np.array([1.0, 0, 1]))),
        (str(np.array([True, False, True])), [1, 0, 1]),
        ("[np.int64(0), np.int64(2)]", [1, 0, 1]),
        ("[np.True_, np.False_, np.True_]", [1, 0, 1]),
        ("[np.str_('hot'), np.str_('a;b')]", [1, 0, 1]),
        ("['hot'\n 'a;b']", [1, 0, 1]),
        ('{"hot": "1.0", "worn out": 0, "a;b": "True"}', [1, 0, 1]),
    ],
)
def test_a_list_of_labels_is_read_as_people_write_it(cell, expected):
    assert read_label_lists([cell], np.array([1]), NAMES)[0].tolist() == [expected]


@pytest.mark.parametrize(
    ("cell", "names", "cause"),
    [
        ("hot;cold", NAMES, "'cold' is unknown"),
        ("hot,worn out", NAMES, "is unknown"),
        ("[hot", NAMES, "not a list"),
        ('{"hot": 0.4}', NAMES, "column 'hot'.*Write 1 or 0"),
        ("[0, 1]", ("a", "b"), "or the labels' indices"),
    ],
)
def test_an_unclear_list_is_refused_with_its_row(cell, names, cause):
    with pytest.raises(RowError, match=f"Row 7.*{cause}"):
        read_label_lists(["", cell], np.array([6, 7]), names)
