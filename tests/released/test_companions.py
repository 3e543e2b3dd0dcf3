"""Encoded rows, packed files and monitors' states that a release wrote. None is written again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.monitor import Monitor
from tests.blobs import leaning_texts
from tests.pack.reader import read_settings, run_packed
from tests.released.cases import assert_stored_fields, bundle_of, each_stored, named

pytestmark = pytest.mark.filterwarnings("ignore:.*(texts were cut|read in that order)")


@each_stored("encoded-*.pickle")
def test_encoded_rows_load_and_give_the_scores_that_they_gave(path, case, monkeypatch):
    monkeypatch.chdir(bundle_of(path, case).parent)
    stored, model = pickle.loads(path.read_bytes()), edgeuq.load(case["bundle"], device="cpu")
    for rows in (stored, pickle.loads(pickle.dumps(stored))):
        assert isinstance(rows, edgeuq.EncodedRows) and len(rows) == len(case["rows"])
        scores = model.score(rows, **case["score"])
        assert_stored_fields(scores.fields(), case)
        assert scores.truncated == model.score(case["rows"]).truncated
        last = model.score(rows[-1:], **case["score"])
        np.testing.assert_allclose(last.uncertainty, scores.uncertainty[-1:], 1e-5)


@each_stored("encoded-*.pickle")
def test_encoded_rows_still_know_their_preprocessing(path, case, copy_of):
    bundle = copy_of(bundle_of(path, case))
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["preprocess"] |= {
        "text": {"truncation_side": "left"},
        "numbers": {"mean": [9.0] * 4, "std": [1.0] * 4},
        "image": {"colours": "rgb"},
        "audio": {"normalize": True},
    }[manifest["preprocess"]["kind"]]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(edgeuq.RowError, match="encoded by another model"):
        edgeuq.load(bundle).score(pickle.loads(path.read_bytes()))


@each_stored("state-*.json")
def test_a_monitor_carries_on_from_its_state_and_its_log(path, case, tmp_path):
    bundle, state = bundle_of(path, case), Path(shutil.copy(path, tmp_path))
    resumed = Monitor(bundle, state=state, **case["score"])
    unbroken, log = Monitor(bundle, **case["score"]), path.with_name(case["log"])
    for monitor in (resumed, unbroken, unbroken):
        list(monitor.follow(log))
    # The first rows of a new stream may be one scene, so only the stored one has their alarms.
    stored = json.loads(path.read_text())["summary"]
    assert resumed.rows == 20 and resumed.summary().alarm_count >= stored["alarm_count"]
    for found, alarm in zip(resumed.summary().alarms, stored["alarms"], strict=False):
        assert (found.row, found.message) == (alarm["row"], alarm["message"])
    assert resumed.summary().subjects == unbroken.summary().subjects
    assert json.loads(state.read_text())["format_version"] == 3
    assert Monitor(bundle, state=state, **case["score"]).summary() == resumed.summary()


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
@each_stored("state-errors.json")
def test_a_state_is_still_refused_with_other_options_or_another_calibration(path, case, copy_of):
    bundle = copy_of(bundle_of(path, case))
    for other in ({"coverage": 0.8}, {"max_error": 0.3}, {"measure": "entropy"}):
        with pytest.raises(edgeuq.OptionError, match="another calibration or other options"):
            Monitor(bundle, state=path, **case["score"] | other)
    texts = leaning_texts(300, 8)[0]
    calibrate((texts, edgeuq.load(bundle).score(texts).prediction), bundle, method="softmax")
    with pytest.raises(edgeuq.OptionError, match="another calibration or other options"):
        Monitor(bundle, state=path, **case["score"])


@each_stored("*.onnx")
def test_a_packed_file_still_runs_and_force_replaces_it(path, case, run_cli, tmp_path):
    found = named(run_packed(path, case["rows"]), read_settings(path)["labels"])
    assert_stored_fields(found, case)

    for file in path.parent.glob(f"{path.stem}.*"):
        if file.is_file():
            shutil.copy(file, tmp_path)
    command = ["pack", "-b", bundle_of(path, case), "-o", path.name]
    refused = run_cli(*command)
    assert refused.exit_code == 1 and "Replace it with --force" in refused.stderr
    assert run_cli(*command, "--force").exit_code == 0
    assert read_settings(tmp_path / path.name)["sha256"] != read_settings(path)["sha256"]
