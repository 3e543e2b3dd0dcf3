import numpy as np
import pytest

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.uncertainty.metrics import auroc
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences

ROWS, _ = blobs(1000, seed=1)


@pytest.fixture
def bundle(mlp_bundle, copy_of):
    return copy_of(mlp_bundle)


@pytest.fixture
def train(tmp_path):
    return write_blobs(tmp_path / "train.csv", 2000, seed=2)


@pytest.mark.parametrize("labelled", [True, False])
def test_novelty_finds_far_rows_of_which_softmax_is_sure(bundle, tmp_path, labelled):
    fitted = fit_novelty(write_blobs(tmp_path / "train.csv", 2000, labelled=labelled), bundle)
    assert (fitted.rows, fitted.held_out_rows, fitted.classes) == (1600, 400, 3)
    scores = edgeuq.load(bundle).score(np.concatenate([ROWS, ROWS * 6]), measure="novelty")
    is_far = np.arange(2000) >= 1000
    assert auroc(scores.uncertainty, is_far) > 0.95
    assert auroc(scores.least_confidence, is_far) < 0.5
    assert (scores.novelty[:1000] > 0.9).mean() == pytest.approx(0.1, abs=0.04)


def test_hybrid_is_the_mean_of_two_ranks_among_the_holdout(bundle, train, tmp_path):
    fit_novelty(train, bundle, holdout=write_blobs(tmp_path / "holdout.csv", 1000, seed=1))
    scores = edgeuq.load(bundle).score(ROWS, method="mc")
    ranks = [v.argsort().argsort() / 1000 for v in (scores.novelty, scores.least_confidence)]
    assert scores.hybrid == pytest.approx(np.mean(ranks, axis=0), abs=0.01)


def test_deferring_by_hybrid_needs_a_later_calibration_on_other_rows(bundle, train, tmp_path):
    def score():
        return edgeuq.load(bundle).score(ROWS, measure="hybrid", max_error=0.2)

    def assert_refused():
        with pytest.raises(EdgeuqError, match="edgeuq calibrate DATA"):
            score()

    validation = write_blobs(tmp_path / "validation.csv", 2000, seed=3)
    calibrate(validation, bundle, method="softmax")
    fit_novelty(train, bundle)
    assert_refused()
    with pytest.raises(EdgeuqError, match="as training rows"):
        calibrate(train, bundle, method="softmax")
    assert_refused()

    calibrate(validation, bundle, method="softmax")
    scores = score()
    assert scores.hybrid[~scores.defer].max() < scores.hybrid[scores.defer].min()
    assert np.array_equal(scores.novelty, edgeuq.load(bundle).score(ROWS, raw=True).novelty)

    with pytest.warns(EdgeuqWarning, match="until you calibrate again"):
        fit_novelty(write_blobs(tmp_path / "other.csv", 500, seed=4), bundle)
    assert_refused()


@pytest.mark.filterwarnings("ignore:The temperature stopped")
@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_every_fitted_field_is_the_same_alone_and_in_a_batch(
    text_bundle, copy_of, tmp_path, method
):
    bundle, lengths = copy_of(text_bundle), np.arange(300) % 30 + 5
    (tmp_path / "train.txt").write_text("\n".join(sentences(lengths)))
    texts = sentences(lengths, seed=1)
    lines = [f"{text},{index % 3}" for index, text in enumerate(texts)]
    (tmp_path / "validation.csv").write_text("\n".join(["text,label", *lines]))
    assert set(fit_novelty(tmp_path / "train.txt", bundle).views) == {"last", "middle"}
    calibrate(tmp_path / "validation.csv", bundle)

    model, new = edgeuq.load(bundle), sentences([1, 40, 7, 12, 12, 25], seed=2)
    options = {"method": method, "measure": "hybrid", "coverage": 0.6, "max_error": 0.8}
    together = model.score(new, **options).fields()
    alone = [model.score([text], **options).fields() for text in new]
    for name in ("probabilities", "novelty", "hybrid", "set", "defer"):
        stacked = np.concatenate([fields[name] for fields in alone])
        np.testing.assert_allclose(stacked * 1.0, together[name] * 1.0, rtol=0, atol=1e-4)


def test_asking_before_fitting_names_the_command(mlp_bundle):
    with pytest.raises(EdgeuqError, match="edgeuq fit novelty TRAIN"):
        edgeuq.load(mlp_bundle).score(ROWS, measure="hybrid")


@pytest.mark.parametrize("rows", [1, 19])
def test_too_few_rows_are_refused(bundle, tmp_path, rows):
    with pytest.raises(EdgeuqError, match="needs 10 rows to fit and 10 to hold out"):
        fit_novelty(write_blobs(tmp_path / "few.csv", rows), bundle)
