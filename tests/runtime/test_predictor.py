"""The Python API."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.runtime.devices.session import Session
from tests.blobs import blobs, sentences

TEXTS = sentences([1, 2, 2, 3, 8, 9, 9, 21, 40, 61])
ROWS = blobs(300)[0]


def test_samples_differ_and_repeat_for_a_seed(text_bundle):
    first, second = edgeuq.load(text_bundle), edgeuq.load(text_bundle)
    samples = first.score(TEXTS, method="mc", k=20, seed=3).samples
    assert samples.shape == (10, 20, 3)
    assert len(np.unique(samples[0], axis=0)) >= 19
    np.testing.assert_array_equal(samples, second.score(TEXTS, method="mc", k=20, seed=3).samples)
    assert not np.allclose(samples, second.score(TEXTS, method="mc", k=20, seed=4).samples)


def test_a_row_scores_alike_in_any_company(text_bundle):
    alone = [edgeuq.load(text_bundle).score(text, method="mc").probabilities[0] for text in TEXTS]

    @settings(derandomize=True, max_examples=25, deadline=None)
    @given(st.lists(st.integers(0, 9), min_size=1), st.integers(1, 600), st.integers(1, 2))
    def check(rows, budget, threads):
        model = edgeuq.load(text_bundle, max_batch_tokens=budget, threads=threads)
        found = model.score([TEXTS[row] for row in rows], method="mc").probabilities
        np.testing.assert_allclose(found, [alone[row] for row in rows], atol=1e-5)

    check()


def test_the_encoder_runs_once_and_all_samples_take_one_call(text_bundle, monkeypatch):
    calls, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda s, *a, **k: calls.append(s._name) or run(s, *a, **k))
    edgeuq.load(text_bundle).score(TEXTS[:4], method="mc", k=1000)
    assert calls == ["encoder.onnx", "head.onnx"]


def test_memory_is_bounded_when_every_site_is_sampled(sampled_everywhere, monkeypatch):
    monkeypatch.setattr("edgeuq.runtime.heads._CACHED_VALUES", 2**20)
    model, peaks = edgeuq.load(sampled_everywhere), []
    for k in (100, 1000):
        tracemalloc.start()
        model.score(TEXTS[-2], method="mc", k=k)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_stratified_masks_leave_no_error_in_a_linear_heads_mean(mlp_bundle):
    model = edgeuq.load(mlp_bundle)
    mean = model.score(ROWS, method="mc", k=20).samples.mean(axis=1)
    np.testing.assert_allclose(mean, model.score(ROWS, method="plain").samples[:, 0], atol=1e-5)


def test_the_measure_fills_uncertainty(mlp_bundle):
    model = edgeuq.load(mlp_bundle)
    scores = model.score(ROWS, method="mc", measure="mutual-information")
    np.testing.assert_array_equal(scores.uncertainty, scores.mutual_information)
    np.testing.assert_array_equal(scores.pl_variance, model.score(ROWS).pl_variance)
    assert list(scores.prediction) == [model.labels[i] for i in scores.probabilities.argmax(axis=1)]
    assert not hasattr(model.score(ROWS), "mutual_information")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS[:, :3], {}, r"shape \[4\].*\[300, 3\]"),
        (["a film"], {}, "Row 1: this model takes rows of 4 numbers"),
        ([], {}, "no rows"),
        ([[0, 0, 0, 0], [0, 0, np.nan, 0]], {}, "Row 2.*column 3"),
        ([[0, 1e39, 0, 0]], {}, "Row 1.*column 2"),
        ([[0, 0, 0, 0], [3e38, -3e38, 3e38, 3e38]], {}, "Row 2.*output is not finite"),
        (ROWS, {"method": "bayes"}, "softmax, mc"),
        (ROWS, {"measure": "dropout-entropy"}, 'method="mc"'),
        (ROWS, {"dropout_rate": 0.2}, 'method="mc"'),
    ],
)
def test_bad_numbers_and_options_are_named(mlp_bundle, rows, options, message):
    with pytest.raises(EdgeuqError, match=message):
        edgeuq.load(mlp_bundle).score(rows, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [(None, "is missing"), (float("nan"), "is missing"), ("\ud800", "Unicode"), (1, "characters")],
    ids=["none", "nan", "surrogate", "too long"],
)
def test_a_bad_text_is_named(text_bundle, row, message):
    with pytest.raises(EdgeuqError, match=f"Row 2: .*{message}"):
        edgeuq.load(text_bundle).score(["fine", "a" * 10_000_001 if row == 1 else row])


def test_stratified_masks_come_closer_to_the_true_mean_than_independent_ones(mlp_bundle):
    model, rows = edgeuq.load(mlp_bundle), blobs(50)[0]
    exact = model.score(rows, method="mc", k=5000, masks="independent", raw=True).probabilities

    def error(masks):
        runs = [model.score(rows, method="mc", seed=s, masks=masks, raw=True) for s in range(1, 9)]
        return np.mean([np.abs(each.probabilities - exact) for each in runs])

    assert error("stratified") < 0.7 * error("independent")
    with pytest.raises(edgeuq.EdgeuqError, match="raw=True"):
        model.score(rows, method="mc", masks="independent")
    with pytest.raises(edgeuq.EdgeuqError, match="draws no masks"):
        model.score(rows, masks="independent", raw=True)
