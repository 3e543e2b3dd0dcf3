import contextlib

import numpy as np
import pytest

from edgeuq import EdgeuqError
from edgeuq.bundle import Head
from edgeuq.calibration.method import split_rows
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


def test_threshold_rows_have_no_say_in_the_calibrator_nor_tuning_rows_in_the_scores():
    draws, truth = overconfident(np.random.default_rng(0), 300)
    tuning, thresholds = split_rows(300)
    assert sorted([*tuning, *thresholds]) == list(range(300))
    changed = truth.copy()
    changed[thresholds] = 0
    assert np.array_equal(fit(draws, changed).calibrator, fit(draws, truth).calibrator)
    assert np.array_equal(fit(draws, truth).truth, truth[thresholds])


def test_a_file_sorted_by_label_is_split_evenly():
    tuning, _ = split_rows(1000)
    assert (tuning < 500).mean() == pytest.approx(0.5, abs=0.05)


def test_both_guarantees_hold_from_logits_to_decisions():
    rng = np.random.default_rng(0)
    new, new_truth = overconfident(rng, 10_000)
    coverages, errors = [], []
    for _ in range(200):
        stored = fit(*overconfident(rng, 198))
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
