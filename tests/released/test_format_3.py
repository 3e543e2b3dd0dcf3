"""What format 3 added: policies, recordings, and the files of a deployment."""

import dataclasses
import json
import shutil

import pytest

import edgeuq
from edgeuq import scoring
from edgeuq.bench import read_results
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.monitor import Monitor, report
from tests.released.cases import HERE
from tests.released.test_stored_files import assert_holds

FOLDER = HERE / "format-3"
TABLE, LOG, SHEET = (FOLDER / f"table{end}" for end in (".edgeuq", "-log.jsonl", "-sheet.csv"))
pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


def test_the_folder_holds_all_that_is_new():
    manifests = {path.stem: open_bundle(path).manifest for path in FOLDER.glob("*.edgeuq")}
    assert {each.format_version for each in manifests.values()} == {3}
    assert manifests["table"].preprocess.categories and manifests["table"].preprocess.gaps
    assert manifests["targets"].policy.max_width and manifests["pump"].policy.hop == 3
    assert manifests["shrunk"].checks["shrink"] >= 2
    assert "at most 10% of accepted answers" in edgeuq.load(TABLE).promise
    assert read_results(FOLDER / "table-results.json").replacement.differences


def test_a_recording_gives_the_events_that_it_gave(tmp_path):
    output = tmp_path / "events.jsonl"
    scoring.score(FOLDER / "pump.csv", FOLDER / "pump.edgeuq", output=output, events=True)
    found, stored = (
        list(map(json.loads, path.read_text().splitlines()))
        for path in (output, FOLDER / "pump-events.jsonl")
    )
    assert stored and found == [pytest.approx(each, abs=1e-4) for each in stored]


def test_a_log_and_its_sheet_give_the_verdict_that_they_gave(tmp_path):
    stored = json.loads((FOLDER / "table-summary.json").read_text())
    state = json.loads((FOLDER / "table-state.json").read_text())["summary"]
    del state["format_version"]
    resumed = Monitor(TABLE, state=shutil.copy(FOLDER / "table-state.json", tmp_path))
    assert_holds(dataclasses.asdict(resumed.summary()), state)
    assert not list(resumed.follow(LOG)) and resumed.rows == 400  # none is counted twice
    (found,) = Monitor(TABLE).measure(LOG, SHEET)
    assert dataclasses.asdict(found) == pytest.approx(stored["measured"][0])
    report(FOLDER / "table-summary.json", tmp_path / "page.html")
    assert "150 labels" in (tmp_path / "page.html").read_text()


def test_the_sheet_still_calibrates(tmp_path):
    (fit,) = calibrate(SHEET, TABLE, output=tmp_path / "new.edgeuq", policy=False)
    assert 60 < fit.threshold_rows <= 150
