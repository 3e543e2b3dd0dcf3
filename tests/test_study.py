"""The study's one command, on a few rows."""

import json
import runpy

import pytest

from tests.manual import ROOT
from tests.models import save_transformer


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
@pytest.mark.slow
def test_the_study_runs_and_resumes(data_folder, tmp_path, monkeypatch, capfd):
    encoder = save_transformer("bert", tmp_path / "tiny", max_position_embeddings=96)
    command = [ROOT / "bench/study/run.py", data_folder, "--smoke", "--work", tmp_path]
    command += ["--transformer", encoder, "--only", "sst2", "regression"]
    monkeypatch.setattr("sys.argv", list(map(str, command)))
    monkeypatch.syspath_prepend(command[0].parent)
    monkeypatch.setattr("edgeuq.bench.intervals._MOST_RESAMPLES", 20)
    run = runpy.run_path(str(command[0]))["main"]
    run()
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
    capfd.readouterr()
    run()
    assert capfd.readouterr().err == "sst2-CNN: test\n"
    assert json.loads((results / "text.json").read_text()) == pairs
