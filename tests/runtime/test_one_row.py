"""A single row takes shortcuts, which must give what it would get in a batch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

import edgeuq
from edgeuq import RowError
from edgeuq.tasks.classification.results import Logits
from edgeuq.uncertainty.summary import Draws, Output
from tests.blobs import blobs


def summary(logits):
    classes = logits.shape[2]
    return Logits(
        Draws(logits, logits[:, 0]), Output(kind="logits", width=classes), np.arange(classes)
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 40), st.sampled_from([1, 5, 20]), st.sampled_from([0.1, 20, 500]))
def test_one_rows_summary_is_that_of_scipy_and_keeps_ties(classes, k, spread):
    logits = (spread * np.random.default_rng(classes).normal(size=(1, k, classes))).astype("f4")
    expected = softmax(logits.astype(np.float64), axis=2).mean(axis=1)
    found = summary(logits)
    np.testing.assert_allclose(found.probabilities, expected, 1e-10, 1e-300)
    np.testing.assert_allclose(
        found.least_confidence, [np.sort(expected)[0, :-1].sum()], 1e-10, 1e-300
    )
    assert summary(logits[..., :1].repeat(classes, axis=2)).prediction == [0]


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_a_small_model_takes_one_call_and_gives_the_same(mlp_bundle, method, monkeypatch):
    model, rows = edgeuq.load(mlp_bundle, device="cpu"), blobs(5)[0].astype(np.float32)
    together = model.score(rows, method=method).fields()
    for file in ("encoder.onnx", "head.onnx"):
        monkeypatch.setattr(model._engine.session.by_file[file], "run", None)
    for at, row in enumerate(rows):
        for form in (row[None], row.tolist(), np.asfortranarray(rows)[at : at + 1]):
            alone = model.score(form, method=method).fields()
            assert alone.pop("prediction") == together["prediction"][at]
            for name, values in alone.items():
                np.testing.assert_allclose(values[0], together[name][at], 1e-5, 1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_needs_no_converting_is_still_checked(mlp_bundle, bad):
    with pytest.raises(RowError, match="column 3 is not a finite"):
        edgeuq.load(mlp_bundle).score(np.float32([[0, 0, bad, 0]]))


@pytest.mark.parametrize("keeps_prediction", [False, True])
@pytest.mark.parametrize("seed", range(30))
def test_pythons_numbers_give_what_numpy_gives(seed, keeps_prediction):
    rng = np.random.default_rng(seed)
    classes = int(rng.integers(2, 33))
    logits = (rng.choice([0.1, 5, 500]) * rng.normal(size=(1, 1, classes))).round(1).astype("f4")
    curve = np.array([[0, 1.5, 4], rng.uniform(0.2, 2, 3)])
    calibrator = [None, curve, np.append(0.7, rng.normal(size=classes))][seed % 3]
    output = Output(kind="logits", width=classes)
    given = (
        Draws(logits, logits[:, 0]),
        output,
        np.arange(classes),
        calibrator,
        False,
        keeps_prediction,
    )
    right, found = Logits(*given), Logits.for_one_row(output, sampled=False)(*given)
    assert type(found) is not Logits and found.prediction == right.prediction
    for name in ("probabilities", "least_confidence", "confidence", "entropy"):
        np.testing.assert_allclose(getattr(found, name), getattr(right, name), 1e-10, 1e-300)
