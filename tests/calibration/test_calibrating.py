import numpy as np
import pytest

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import is_calibrated, parts_of, rows_seen_in_fitting
from edgeuq.uncertainty.samplers import Sampling
from tests.blob_files import write_blobs
from tests.blobs import blobs
from tests.metrics import negative_log_likelihood

ROWS, TRUTH = blobs(4000, seed=1)


@pytest.fixture
def bundle(mlp_bundle, copy_of):
    return copy_of(mlp_bundle)


@pytest.fixture
def data(tmp_path):
    return write_blobs(tmp_path / "validation.csv", 1200)


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_probabilities_improve_and_decisions_keep_their_levels(bundle, data, method):
    before = edgeuq.load(bundle).score(ROWS, method=method)
    (report,) = calibrate(data, bundle, method=method)
    model = edgeuq.load(bundle)
    raw = model.score(ROWS, method=method, raw=True)
    scores = model.score(ROWS, method=method, coverage=0.9, max_error=0.15)

    assert scores.calibrated and not raw.calibrated
    assert np.array_equal(raw.probabilities, before.probabilities)
    assert np.array_equal(scores.energy, raw.energy)
    assert report.after["NLL"] < report.before["NLL"]
    losses = [negative_log_likelihood(s.probabilities, TRUTH) for s in (scores, raw)]
    assert losses[0] < losses[1]
    assert scores.set[np.arange(len(TRUTH)), TRUTH].mean() == pytest.approx(0.9, abs=0.03)
    wrong = scores.probabilities.argmax(axis=1) != TRUTH
    assert wrong[~scores.defer].mean() <= 0.15 < wrong.mean()
    assert scores.uncertainty[~scores.defer].max() < scores.uncertainty[scores.defer].min()


def test_every_method_is_fitted_from_one_encoder_pass(bundle, data, monkeypatch):
    encoded, encode = [], Engine.encode

    def counting(engine, feed):
        encoded.extend(next(iter(feed.values())))
        return encode(engine, feed)

    monkeypatch.setattr(Engine, "encode", counting)
    reports = calibrate(data, bundle, k=[5, 10], device="cpu")
    assert [(r.method, r.k) for r in reports] == [("softmax", 1), ("mc", 5), ("mc", 10)]
    assert len(encoded) == 1200


def test_a_fit_applies_only_to_its_own_sampling(bundle, data):
    calibrate(data, bundle, k=10)
    opened = open_bundle(bundle)
    assert is_calibrated(opened, Sampling("plain", k=3, seed=4))
    assert is_calibrated(opened, Sampling("mc", k=10, dropout_rate=0.3))  # the trained rate
    for other in (Sampling("mc", 20), Sampling("mc", 10, seed=1), Sampling("mc", 10, 0, 0.5)):
        assert not is_calibrated(opened, other)

    model = edgeuq.load(bundle)
    with pytest.raises(EdgeuqError, match=r"edgeuq calibrate DATA .* --method mc --k 20 --seed 0"):
        model.score(ROWS[:2], method="mc", max_error=0.2)
    with pytest.raises(EdgeuqError, match=r"--k 10 --seed 0 --dropout-rate 0\.5"):
        model.score(ROWS[:2], method="mc", k=10, dropout_rate=0.5, coverage=0.9)


def test_calibrating_again_replaces_only_the_same_sampling(bundle, data, tmp_path):
    calibrate(data, bundle)
    calibrate(write_blobs(tmp_path / "more.csv", 300, seed=5), bundle, method="mc")
    calibrate(data, bundle, method="softmax")
    assert len(parts_of(open_bundle(bundle), "calibration")) == 2
    assert [len(list(bundle.glob(f"{kind}-*"))) for kind in ("calibration", "chances")] == [2, 2]
    mixed = np.concatenate([blobs(1200)[0][:7], blobs(300, seed=5)[0][:4], ROWS])
    assert rows_seen_in_fitting(open_bundle(bundle), mixed) == 11


def test_an_output_leaves_the_bundle_alone_and_is_not_overwritten(bundle, data, tmp_path):
    output = tmp_path / "calibrated.edgeuq"
    calibrate(data, bundle, output=output)
    assert open_bundle(output).manifest.parts and not open_bundle(bundle).manifest.parts
    with pytest.raises(EdgeuqError, match="force=True"):
        calibrate(tmp_path / "never-read.csv", bundle, output=output)


def test_aps_sets_per_class_cover_each_class_and_are_never_empty(bundle, data):
    calibrate(data, bundle, sets="aps", per_class=True)
    sets = edgeuq.load(bundle).score(ROWS, coverage=0.9).set
    assert sets.any(axis=1).all()
    assert [sets[c == TRUTH, c].mean() for c in range(3)] == pytest.approx([0.9] * 3, abs=0.05)


def test_a_file_of_18_rows_is_told_that_it_needs_19(bundle, tmp_path):
    with pytest.warns(EdgeuqWarning, match="too few to tune"):
        calibrate(write_blobs(tmp_path / "few.csv", 18), bundle)
    model = edgeuq.load(bundle)
    with pytest.raises(EdgeuqError, match="needs 19"):
        model.score(ROWS, coverage=0.95)
    assert model.score(ROWS, coverage=0.9).set.shape == (4000, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coverage": 0.9}, "edgeuq calibrate DATA"),
        ({"max_error": 0.1}, "edgeuq calibrate DATA"),
        ({"coverage": 95}, "above 0 and below 1"),
        ({"max_error": float("nan")}, "above 0 and below 1"),
        ({"coverage": 0.9, "raw": True}, "raw=True"),
        ({"keep_top": True}, "Add `coverage`"),
    ],
)
def test_a_decision_that_cannot_be_made_is_refused(mlp_bundle, options, message):
    with pytest.raises(EdgeuqError, match=message):
        edgeuq.load(mlp_bundle).score(ROWS[:1], **options)


def test_rows_without_labels_are_refused(bundle, tmp_path):
    with pytest.raises(EdgeuqError, match="no labels"):
        calibrate(write_blobs(tmp_path / "bare.csv", 50, labelled=False), bundle)
