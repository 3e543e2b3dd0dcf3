import contextlib

import numpy as np
import pytest

from edgeuq import EdgeuqError
from edgeuq.bundle import Head
from edgeuq.tasks.classification import Classification
from edgeuq.tasks.classification.results import Logits
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.summary import Draws, Output
from tests.fitting import calibrate_draws

HEAD = Head(sampler="none", output=Output(kind="logits", width=3), graphs=())
LABELS = ("a", "b", "c")


def overconfident(rng, rows):
    logits = rng.normal(0, 3, (rows, 3))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return Draws(4 * logits[:, None], 4 * logits), truth


def fit(draws, truth):
    return calibrate_draws(HEAD, draws, truth, LABELS)[0]


def test_every_row_tunes_and_is_tested():
    draws, truth = overconfident(np.random.default_rng(0), 300)
    stored, report = calibrate_draws(HEAD, draws, truth, LABELS)
    assert report.tuning_rows == report.threshold_rows == report.effective_rows == 300
    assert np.array_equal(stored.truth, truth)


def test_a_bias_for_each_of_many_classes_does_not_flatter_its_rows():
    rng, classes = np.random.default_rng(0), 100
    head = Head(sampler="none", output=Output(kind="logits", width=classes), graphs=())
    labels, skew = tuple(map(str, range(classes))), rng.normal(0, 2, classes)

    def skewed(rows):
        logits = rng.normal(0, 5, (rows, classes))
        truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
        return Draws((logits + skew)[:, None], logits + skew), truth

    (new, truth), covered = skewed(4000), []
    for _ in range(8):
        stored = calibrate_draws(head, *skewed(500), labels, calibrator="bias")[0]
        cover = Classification().cover(stored, ScoreOptions(coverage=0.8), labels)
        sets = Logits(new, head.output, np.array(labels), stored.calibrator).covering(cover)["set"]
        covered.append(sets[np.arange(len(truth)), truth].mean())
    assert 0.785 < np.mean(covered) < 0.85


def test_both_guarantees_hold_from_logits_to_decisions():
    rng = np.random.default_rng(0)
    new, new_truth = overconfident(rng, 10_000)
    coverages, errors = [], []
    for _ in range(200):
        stored = fit(*overconfident(rng, 199))
        summary = Logits(new, HEAD.output, np.array(LABELS), stored.calibrator)
        sets = summary.covering(Classification().cover(stored, ScoreOptions(coverage=0.9), LABELS))[
            "set"
        ]
        coverages.append(sets[np.arange(10_000), new_truth].mean())
        with contextlib.suppress(EdgeuqError):  # a refusal promises nothing
            threshold = stored.deferral_threshold("least_confidence", 0.18)
            errors.append(summary.mistakes(new_truth)[summary.least_confidence <= threshold].mean())
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.008)
    assert len(errors) > 180
    assert np.sum(np.array(errors) > 0.18) <= 200 * 0.1
