"""The study's one command, on a few rows."""

import json
import subprocess
import sys

from tests.manual import ROOT
from tests.models import save_transformer


def test_the_study_runs_and_goes_on_from_where_it_stopped(data_folder, tmp_path):
    encoder = save_transformer("bert", tmp_path / "tiny", max_position_embeddings=96)
    command = [sys.executable, ROOT / "bench/study/run.py", data_folder, "--smoke"]
    command += ["--work", tmp_path, "--transformer", encoder, "--only", "sst2", "regression"]
    subprocess.run(command, check=True)
    results = tmp_path / "smoke/results"
    first = {path.name: path.read_bytes() for path in results.iterdir()}
    assert {"methods.png", "sweeps.png", "text.md"} <= set(first)
    pairs, yacht = json.loads(first["text.json"]), json.loads(first["regression.json"])["yacht"]
    assert list(pairs) == ["sst2, CNN", "sst2, tiny"]
    for pair in pairs.values():
        value, low, high = pair["test"]["Mean MC"]["accuracy"]
        assert 0 < low < value < high < 1
        assert pair["ks"]["stratified"]["5"]["error"] < pair["ks"]["stratified"]["1"]["error"]
    assert yacht["test"]["mc"]["rmse"][0] < 15  # the spread of the target

    (tmp_path / "smoke/sst2-CNN/test.json").unlink()
    again = subprocess.run(command, check=True, capture_output=True, text=True)
    assert [line for line in again.stderr.splitlines() if "sst2-" in line] == ["sst2-CNN: test"]
    assert json.loads((results / "text.json").read_text()) == pairs
