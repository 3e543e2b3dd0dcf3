"""`serve --log`: ids, rotation, a failing disk and a restart."""

import json
import shutil

import pandas
import pytest

from edgeuq import ReadOptions
from edgeuq.calibration import calibrate
from tests.deployed import classes
from tests.serve.client import wait_for

ROW = [0.5, 1, 0, 0]


def logged(path, count):
    wait_for(lambda: path.exists() and path.read_text().count("\n") == count)
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_log_has_each_answer_and_no_input(serving, deployed, tmp_path):
    client = serving(deployed().bundle, log=(log := tmp_path / "log.jsonl"))
    answers = client.results([ROW, ROW])
    answers += client.results([dict(zip("pqrs", ROW, strict=True), id="order 7")])
    answers += client.ask("/predict", {"inputs": [ROW]}, x_request_id="mine")[1]["results"]
    assert logged(log, 4) == answers and [each["id"] for each in answers[2:]] == ["order 7", "mine"]
    assert answers[0]["id"] != answers[1]["id"] and not {*answers[2]} & {*"pqrs"}
    assert answers[0]["version"] == client.ask("/health")[1]["version"]

    log.rename(tmp_path / "log.jsonl.1")
    tensor = {"name": "values", "shape": [1, 4], "datatype": "FP32", "data": ROW}
    name = client.ask("/v2/models/classes/infer", {"inputs": [tensor]})[1]["id"]
    assert logged(log, 1)[0]["id"] == name


def test_a_failing_disk_costs_no_answer(serving, deployed, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    client = serving(deployed().bundle, log=folder / "log.jsonl")
    shutil.rmtree(folder)
    assert client.results([ROW])
    wait_for(lambda: client.ask("/health")[1]["log"] == "failing")
    assert client.metric("log_lost_rows_total") == 1
    folder.mkdir()
    assert client.results([ROW]) == logged(folder / "log.jsonl", 1)
    wait_for(lambda: client.ask("/health")[1]["log"] == "ok")


def test_the_monitor_carries_on_after_a_restart(serving, deployed, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeuq.serve.recorder._STATE_SECONDS", 0)
    log, state = tmp_path / "log.jsonl", tmp_path / ".log.jsonl.state"
    serving(deployed().bundle, log=log).results([ROW] * 5)
    wait_for(lambda: state.exists() and json.loads(state.read_text())["summary"]["rows"] == 5)
    assert serving(deployed().bundle, log=log).ask("/info")[1]["monitor"]["rows"] == 5


@pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
def test_bare_numbers_are_kept_by_the_models_names(serving, deployed, copy_of, tmp_path):
    rows, labels = classes(2000, 2)
    calibrate(
        (pandas.DataFrame(rows, columns=list("pqrs")), labels), bundle := copy_of(deployed().bundle)
    )
    client = serving(bundle, log=(log := tmp_path / "log.jsonl"), reading=ReadOptions(keep=("q",)))
    client.results([ROW]), client.results(ROW)
    assert [each["q"] for each in logged(log, 2)] == [ROW[1]] * 2
