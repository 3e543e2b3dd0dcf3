"""What would break a promise without any unusual option, and must not."""

import numpy as np
import pandas as pd
import pytest

import edgeuq
from edgeuq import EdgeuqWarning, OptionError, RowError
from edgeuq.bench import bench, evaluate
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.monitor import Monitor
from edgeuq.pack import pack
from edgeuq.scoring import score
from tests.decisions.machines import detector, readings
from tests.deployed import label_lists, texts
from tests.export.by_hand import exported
from tests.multi_label.test_commands import export_faults
from tests.pack.reader import assert_same_fields, run_packed
from tests.stored_bundles import TEXT

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, TRUTH = readings(3000, 3, faulty=0.5)


@pytest.fixture
def bundle(detector_bundle, copy_of):
    return copy_of(detector_bundle)


def test_training_rows_give_no_promise_in_either_order(bundle):
    calibrate((ROWS, TRUTH), bundle, method="softmax")
    fit_novelty(readings(200, 1), bundle, holdout=ROWS)
    edgeuq.load(bundle).score(ROWS, max_error=0.1)
    fit_novelty(ROWS[:1000], bundle)
    fit_novelty(readings(200, 2), bundle)  # which does not make it forget
    for limit in ({"max_error": 0.1}, {"coverage": 0.9}, {"max_miss": {"fault": 0.1}}):
        with pytest.raises(OptionError, match=r"1,000 of the calibration's rows .* training rows"):
            edgeuq.load(bundle).score(ROWS, **limit)
    with pytest.raises(RowError, match="1,000 of the 1,000 rows as training rows"):
        calibrate((ROWS[:1000], TRUTH[:1000]), bundle)
    with pytest.warns(EdgeuqWarning, match="Left out 1,000 of the 3,000 rows"):
        assert calibrate((ROWS, TRUTH), bundle)[0].threshold_rows == 2000
    edgeuq.load(bundle).score(ROWS, max_error=0.1)


def test_a_limit_on_novelty_waits_for_rows_that_the_model_never_saw(bundle):
    fit_novelty(0.7 * readings(1000, 1, faulty=0.5)[0], bundle)
    model = edgeuq.load(bundle)
    assert model.score(ROWS, measure="novelty").novelty.mean() > 0.6
    with pytest.raises(OptionError, match="never saw"):
        model.score(ROWS, max_novelty=0.9)
    calibrate(readings(2000, 2, faulty=0.5), bundle)
    scores = edgeuq.load(bundle).score(ROWS, max_novelty=0.9, max_error=0.1)
    assert (scores.defer_reason == "novel").mean() == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("seen_by", ["export", "fit", "calibrate"])
def test_columns_are_matched_by_the_names_that_the_bundle_has_seen(seen_by, tmp_path):
    frame = pd.DataFrame(ROWS, columns=[*"pqrs"])
    frame.assign(label=TRUTH).to_csv(known := tmp_path / "known.csv", index=False)
    example = {"example": known} if seen_by == "export" else {}
    result, model = exported(detector(tmp_path / "m.onnx"), tmp_path, **example)
    encoded, expected = model.encode(ROWS), model.score(ROWS).prediction
    if seen_by == "fit":
        fit_novelty(frame[:2000], result.path, holdout=frame[2000:][[*"srqp"]])
    elif seen_by == "calibrate":
        calibrate(known, result.path)
    model = edgeuq.load(result.path)
    for rows in (frame[[*"srqp"]], ROWS, encoded):
        assert np.array_equal(model.score(rows).prediction, expected)
    if seen_by == "fit":
        assert model.score(ROWS).novelty.mean() == pytest.approx(0.5, abs=0.04)
    frame[[*"srqp"]].to_csv(tmp_path / "new.csv", index=False)
    score(tmp_path / "new.csv", result.path, output=tmp_path / "out.csv")
    assert np.array_equal(pd.read_csv(tmp_path / "out.csv").prediction.astype(str), expected)
    with pytest.raises(RowError, match="no column for the model's features 's'"):
        model.score(frame.rename(columns={"s": "t"}))


@pytest.mark.parametrize("cut_rows", [29, 30])
def test_a_cut_row_is_deferred_unless_enough_calibration_rows_were_cut(cut_rows, copy_of):
    bundle, rows = copy_of(TEXT), texts(400, 5)[0]
    rows[:cut_rows] = [f"{row} " * 300 for row in rows[:cut_rows]]
    labels = edgeuq.load(bundle).score(rows, raw=True).prediction
    calibrate((rows, labels), bundle, method="softmax")
    model, new = edgeuq.load(bundle), [rows[-1], "fine " * 900, None, rows[-2]]
    expected = [None, "cut" if cut_rows < 30 else None, None]
    scores = model.score(new, max_error=0.1, on_error="skip")
    encoded = model.encode([each for each in new if each])
    for found in (scores, model.score(encoded, max_error=0.1)):
        assert found.defer_reason.tolist() == expected
    assert Monitor(bundle, max_error=0.1).update(scores) == []
    if cut_rows < 30:
        with pytest.raises(OptionError, match="there are 371"):
            model.score(rows, max_error=0.001)


def test_another_k_or_seed_is_calibrated_too(bundle):
    calibrate(readings(2000, 1), bundle)
    model, rows = edgeuq.load(bundle), readings(2000, 2)[0]
    for options in ({"k": 50}, {"seed": 1}):
        scores = model.score(rows, method="mc", **options)
        assert scores.calibrated and scores.probabilities[:, 1].mean() == pytest.approx(0.1, 0.15)


@pytest.mark.parametrize("slip", [(ROWS, 1 - TRUTH), (ROWS[:39], TRUTH[:39])])
def test_a_slip_needs_force_to_replace_a_working_calibration(slip, bundle):
    with pytest.warns(EdgeuqWarning, match="near chance|too few"):
        calibrate(slip, bundle)
    calibrate((ROWS, TRUTH), bundle)
    version = edgeuq.load(bundle).version
    with pytest.raises(OptionError, match=r"Nothing was stored.* force=True"):
        calibrate(slip, bundle)
    assert edgeuq.load(bundle).version == version
    calibrate(slip, bundle, force=True)
    assert edgeuq.load(bundle).version != version


@pytest.mark.parametrize("copies", [1, 8])
def test_the_one_row_of_a_rare_class_leaves_no_trace_but_its_hash(copies, bundle, tmp_path):
    stored = []
    for secret in ([9, 9, 9, 9], [-7, 3, 1, 5]):
        rows = np.vstack([[secret] * copies, ROWS[:300]])
        fit_novelty((rows, [1] * copies + [0] * 300), bundle, holdout=ROWS[300:])
        (part,) = bundle.glob("novelty-*.npz")
        stored.append({n: a for n, a in np.load(part).items() if n != "row_hashes"})
    np.testing.assert_equal(*stored)


def test_a_class_that_the_model_lacks_counts_as_a_mistake(bundle, hurried):
    labels = np.array(["ok", "fault"], object)[TRUTH]
    labels[::10] = "leak"
    with pytest.warns(EdgeuqWarning, match="300 of 3,000 rows .* mistakes: 'leak'"):
        (fit,) = calibrate((ROWS, labels), bundle, method="softmax")
    model = edgeuq.load(bundle)
    scores = model.score(ROWS, coverage=0.8, max_error=0.15)
    right = scores.prediction == labels
    assert fit.after["accuracy"] == right.mean() and right[~scores.defer].mean() > 0.85
    figures = evaluate(scores, labels).metrics
    assert figures["accuracy"].value == right.mean()
    assert figures["coverage"].value == pytest.approx(0.8, abs=0.002)
    (run,) = bench((ROWS, labels), bundle, method="softmax").runs
    assert run.methods[0].raw.metrics["accuracy"].value == right.mean()
    for limit in ({"max_error": 0.05}, {"coverage": 0.95}):
        with pytest.raises(OptionError, match=r"cannot show|the model lacks"):
            model.score(ROWS, **limit)
    alarms = Monitor(bundle, coverage=0.8, max_error=0.15).update(
        scores, np.where(np.arange(3000) % 4, labels, "leak")
    )
    assert {alarm.what for alarm in alarms} == {"coverage", "max-error"}
    with pytest.raises(RowError, match="'leak' is unknown"):
        calibrate((ROWS, np.where(np.arange(3000) % 3, "leak", labels)), bundle)


def test_lists_of_labels_keep_their_predictions_and_count_an_unknown_label(tmp_path):
    bundle = export_faults(tmp_path, output_kind="multi-label").path
    rows, truth = label_lists(3000, 4)
    names = np.array(edgeuq.load(bundle).labels)
    truth = np.array([np.isin(names, each) for each in truth])
    rarer = truth & (np.random.default_rng(0).random(truth.shape) < 0.6)
    lists = [[*names[row], *["leak"] * (at % 5 == 0)] for at, row in enumerate(rarer)]
    (fit,) = calibrate((rows, lists), bundle, method="softmax")
    model = edgeuq.load(bundle)
    scores = model.score(rows)
    assert "biases" in fit.calibrator and (scores.prediction & (scores.probabilities < 0.5)).any()
    assert np.array_equal(scores.prediction, model.score(rows, raw=True).prediction)
    chances = np.where(scores.prediction, scores.probabilities, 1 - scores.probabilities)
    assert scores.confidence == pytest.approx(chances.prod(axis=1))
    assert_same_fields(run_packed(pack(tmp_path / "p.onnx", bundle).path, rows), scores, 1e-3)
    right = (scores.prediction == rarer).all(axis=1) & (np.arange(3000) % 5 > 0)
    assert evaluate(scores, lists, ()).metrics["exact_match"].value == right.mean()
    with pytest.raises(OptionError, match="cannot show"):
        model.score(rows, max_error=0.15)


def test_a_query_is_scored_with_its_passage(text_bundle):
    model, pair = edgeuq.load(text_bundle), ("a fine film", "a dull plot")
    scores = model.score(pd.DataFrame([pair], columns=["query", "passage"]))
    assert np.array_equal(scores.probabilities, model.score([pair]).probabilities)
