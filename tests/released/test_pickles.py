"""Pickles and packed files that a release wrote from format 1's bundles. None is written again."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import edgeuq
from tests.pack.reader import read_settings, run_packed

HERE = Path(__file__).parent

pytestmark = pytest.mark.filterwarnings("ignore:.*(texts were cut|read in that order)")


def each_stored(pattern):
    cases = {
        path: case
        for index in sorted(HERE.glob("*-*/expected.jsonl"))
        for case in map(json.loads, index.read_text().splitlines())
        if "file" in case and (path := index.with_name(case["file"])).match(pattern)
    }
    assert cases, pattern
    ids = [f"{path.parent.name}/{path.stem}" for path in cases]
    return pytest.mark.parametrize(("path", "case"), list(cases.items()), ids=ids)


@pytest.fixture
def beside_the_bundles(monkeypatch):
    """The pickles name their bundles by relative paths."""
    monkeypatch.chdir(HERE / "format-1")


def assert_stored_fields(found, case):
    # Other processors, and other versions of Pillow, round differently.
    tolerance = 1e-2 if case["bundle"].startswith("image") else 2e-4
    for name, values in case["fields"].items():
        if found[name].dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)
        else:
            assert found[name].tolist() == values, name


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
    found = run_packed(path, case["rows"])
    if labels := read_settings(path)["labels"]:
        found["prediction"] = np.array(labels)[found["prediction"]]
    assert_stored_fields(found, case)

    for file in path.parent.glob(f"{path.stem}.*"):
        shutil.copy(file, tmp_path)
    command = ["pack", "-b", HERE / "format-1" / case["bundle"], "-o", path.name]
    refused = run_cli(*command)
    assert refused.exit_code == 1 and "Replace it with --force" in refused.stderr
    assert run_cli(*command, "--force").exit_code == 0
    assert read_settings(tmp_path / path.name)["sha256"] != read_settings(path)["sha256"]
