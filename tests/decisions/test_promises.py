"""The limits on misses and on errors, alone and together, by simulation from logits."""

import dataclasses
import re

import numpy as np
import pytest
from scipy.special import expit, softmax
from scipy.stats import beta

from edgeuq import OptionError
from edgeuq.bundle import Head
from edgeuq.runtime.thresholds import joint_deferral
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.evidence import highest_quantile, least_rate, rows_for_rate
from edgeuq.uncertainty.limits import (
    Chances,
    ErrorTests,
    RankedMistakes,
    deferral_threshold,
    likeliest,
    miss_floor,
)
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.summary import PREDICTED, Draws, Output
from tests.fitting import fitted

LABELS = ("ok", "worn", "fault")
ERROR, MISS, NOVELTY = {"max_error": 0.12}, {"max_miss": {"fault": 0.1}}, {"max_novelty": 0.7}


def population(kind, rows=20_000):
    """The surest rows are the most novel, so deferring those raises the error of the rest."""
    rng = np.random.default_rng(0)
    if kind == "logits":
        logits = rng.normal([1, 0, -1], 3, (rows, 3))
        truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    else:
        logits = rng.normal([0, -6, -2], [12, 8, 4], (rows, 3))
        truth = rng.random(logits.shape) < expit(logits)
    head = Head(sampler="none", output=Output(kind=kind, width=3), graphs=())
    sureness = np.abs(logits).sum(axis=1) + rng.normal(size=rows)
    return head, Draws(logits[:, None], logits), truth, sureness.argsort().argsort() / rows


@pytest.mark.parametrize("kind", ["logits", "multi-label"])
def test_each_limit_is_broken_by_at_most_30_of_200_calibrations(kind):
    head, draws, truth, novelty = population(kind)
    summary = OUTPUT_KINDS[kind](draws, head.output, np.array(LABELS))
    wrong, is_fault = summary.mistakes(truth), truth == 2 if truth.ndim == 1 else truth[:, 2]
    passes_over = summary.passed_over[:, 2] != PREDICTED
    # The calibrator is left out, for speed. test_method.py has it.
    whole = fitted(head, draws, truth, LABELS, tunes=False)
    fit, chances = whole.finish()[0], whole.chances("")
    fit.measures["novelty"] = novelty

    combinations = (ERROR, MISS, ERROR | MISS, ERROR | NOVELTY, ERROR | MISS | NOVELTY)
    rng, rates = np.random.default_rng(1), np.full((len(combinations), 200, 2), np.nan)
    for draw in range(200):
        rows = rng.integers(len(fit.truth), size=800)
        drawn = dataclasses.replace(
            fit,
            nonconformity=fit.nonconformity[rows],
            truth=fit.truth[rows],
            mistakes=fit.mistakes[rows],
            cut=None,
            measures={name: values[rows] for name, values in fit.measures.items()},
        )
        its_chances = Chances(
            calibration_file="",
            of_truth=chances.of_truth[rows],
            labels=chances.labels[rows],
            of_labels=chances.of_labels[rows],
        )
        for found, limits in zip(rates, combinations, strict=True):
            options = ScoreOptions(**limits)
            try:
                deferral = joint_deferral(drawn, its_chances, options, LABELS, "least_confidence")
            except OptionError:  # a refusal promises nothing
                continue
            accepted = ~deferral.fields(summary, novelty, summary.least_confidence)["defer"]
            found[draw] = wrong[accepted].mean(), (accepted & passes_over)[is_fault].mean()

    for found, limits in zip(rates, combinations, strict=True):
        errors, misses = found[~np.isnan(found[:, 0])].T
        print(
            limits,
            len(errors),
            (errors > 0.12).sum(),
            np.median(errors),
            (misses > 0.1).sum(),
            np.median(misses),
        )
        assert len(errors) > 180, limits
        if "max_error" in limits:
            assert (errors > 0.12).sum() <= 30 and np.median(errors) > 0.07, limits
        if "max_miss" in limits:
            assert (misses > 0.1).sum() <= 30, limits
    assert np.median(rates[1, :, 1]) > 0.05  # and is not needlessly strict


@pytest.mark.parametrize(("rows", "limit"), [(45, 0.05), (46, 0.05), (300, 0.05), (5000, 0.2)])
def test_the_floor_is_the_highest_order_statistic_that_scipy_allows(rows, limit):
    chances = np.arange(1, rows + 1) / (2 * rows)
    ranks = np.arange(1, rows + 1)
    allowed = ranks[beta.sf(limit, ranks, rows + 1 - ranks) <= 0.1].max()
    floor = miss_floor(np.random.default_rng(0).permutation(chances), limit)
    assert floor < chances[allowed - 1] == pytest.approx(floor, rel=2e-4)


def test_too_few_rows_give_no_floor_and_a_label_that_is_seldom_missed_defers_nothing():
    assert miss_floor(np.full(44, 0.3), 0.05) is None is miss_floor(np.zeros(0), 0.5)
    assert miss_floor(np.append(np.full(999, PREDICTED), 0.001), 0.05) == np.inf


def test_keeping_only_the_likeliest_labels_can_only_overstate_the_error():
    rng = np.random.default_rng(0)
    passed_over, wrong = softmax(rng.normal(size=(500, 40)), axis=1), rng.random(500) < 0.3
    labels, of_labels = likeliest(passed_over)
    kept = Chances(
        calibration_file="", of_truth=np.zeros((0, 1)), labels=labels, of_labels=of_labels
    )
    assert np.array_equal(kept.deferred({7: 0.07}, wrong), passed_over[:, 7] >= 0.07)
    found, true = kept.deferred({7: 0.005}, wrong), passed_over[:, 7] >= 0.005
    assert (found != true).any()
    assert (found <= true)[wrong].all() and (found >= true)[~wrong].all()


@pytest.mark.parametrize("rows", [1, 2, 9, 44, 45, 99, 436, 12_345])
def test_the_nearest_level_is_one_that_the_rows_support(rows):
    assert rows_for_rate(least_rate(rows)) <= rows < rows_for_rate(least_rate(rows) * 0.9)
    assert 1 / (rows + 1) <= round(1 - highest_quantile(rows), 9) < 1.1 / (rows + 1)


def test_a_refused_error_names_one_that_passes_and_rows_that_would_do():
    tests = ErrorTests(RankedMistakes(np.arange(300.0), np.arange(300) % 27 == 0))
    with pytest.raises(OptionError, match="cannot show") as refusal:
        deferral_threshold(tests, 0.05)
    found = re.search(
        r"max_error=([.\d]+)\. .* probably take ([,\d]+) rows or more", str(refusal.value)
    )
    assert deferral_threshold(tests, float(found[1])) > 0
    rows = np.arange(int(found[2].replace(",", "")))
    assert len(rows) < 5000
    assert deferral_threshold(ErrorTests(RankedMistakes(rows * 1.0, rows % 27 == 0)), 0.05) > 0

    with pytest.raises(OptionError, match="no number would"):
        deferral_threshold(ErrorTests(RankedMistakes(np.zeros(200), np.arange(200) < 50)), 0.05)
