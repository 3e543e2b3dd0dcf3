"""Pickles and packed files that a release wrote. None is written again."""

import pickle
import shutil

import numpy as np
import pytest

import edgeuq
from tests.pack.reader import read_settings, run_packed
from tests.released.cases import HERE, assert_stored_fields, each_stored, named

pytestmark = pytest.mark.filterwarnings("ignore:.*(texts were cut|read in that order)")


@pytest.fixture
def beside_the_bundles(monkeypatch):
    """The pickles name their bundles by relative paths."""
    monkeypatch.chdir(HERE / "format-1")


@each_stored("predictor-*.pickle")
def test_a_predictor_loads_and_gives_the_scores_that_it_gave(path, case, beside_the_bundles):
    model = pickle.loads(path.read_bytes())
    assert isinstance(model, edgeuq.Predictor) and model.device == "cpu"
    for each in (model, pickle.loads(pickle.dumps(model))):
        assert_stored_fields(each.score(case["rows"], **case["score"]).fields(), case)


@each_stored("encoded-*.pickle")
def test_encoded_rows_load_and_give_the_scores_that_they_gave(path, case, beside_the_bundles):
    rows, model = pickle.loads(path.read_bytes()), edgeuq.load(case["bundle"], device="cpu")
    assert isinstance(rows, edgeuq.EncodedRows) and len(rows) == len(case["rows"])
    scores = model.score(rows, **case["score"])
    assert_stored_fields(scores.fields(), case)
    assert scores.truncated == model.score(case["rows"]).truncated
    np.testing.assert_allclose(model.score(rows[1:]).novelty, scores.novelty[1:], 1e-5)


@each_stored("*.onnx")
def test_a_packed_file_still_runs_and_force_replaces_it(path, case, run_cli, tmp_path):
    found = named(run_packed(path, case["rows"]), read_settings(path)["labels"])
    assert_stored_fields(found, case)

    for file in path.parent.glob(f"{path.stem}.*"):
        if file.is_file():
            shutil.copy(file, tmp_path)
    bundles = path.parent if "load" in case else HERE / "format-1"
    command = ["pack", "-b", bundles / case["bundle"], "-o", path.name]
    refused = run_cli(*command)
    assert refused.exit_code == 1 and "Replace it with --force" in refused.stderr
    assert run_cli(*command, "--force").exit_code == 0
    assert read_settings(tmp_path / path.name)["sha256"] != read_settings(path)["sha256"]
