"""What format 2 added: that its folder holds all of it, and that a stored monitor carries on."""

import dataclasses
import json
import shutil

import numpy as np
import onnx

from edgeuq.bench import read_results
from edgeuq.bundle import open_bundle
from edgeuq.monitor import Monitor, report
from tests.released.cases import HERE, watched_results
from tests.released.test_stored_files import assert_holds

FOLDER = HERE / "format-2"
LIMITS = {"max_miss": {"fault": 0.1}, "max_novelty": 0.99}


def test_the_folder_holds_all_that_is_new():
    manifests = {path.stem: open_bundle(path).manifest for path in FOLDER.glob("*.edgeuq")}
    assert {each.format_version for each in manifests.values()} == {2}
    kinds = {part.kind for each in manifests.values() for part in each.parts}
    assert kinds >= {"chances", "reference", "exit-novelty"}
    arrays = {name for path in FOLDER.glob("*/*.npz") for name in np.load(path)}
    assert arrays >= {"biased", "exit_scales/by_exit", "raw_information"}
    assert arrays >= {"ranges/slopes", "held_out_rows", "ranked_only"}
    for name, operator in (("text-int8", "QAttention"), ("image-int8", "QLinearConv")):
        encoder = onnx.load(FOLDER / f"{name}.edgeuq/encoder.onnx").graph
        assert operator in {node.op_type for node in encoder.node}
    assert manifests["text"].early_exit.student and manifests["text-int8"].early_exit.student
    assert read_results(FOLDER / "text-results.json").runs[0].exits


def test_a_monitor_carries_on_from_its_state_as_if_it_had_never_stopped(tmp_path):
    bundle, state = (
        FOLDER / "detector.edgeuq",
        shutil.copy(FOLDER / "detector-state.json", tmp_path),
    )
    resumed, unbroken = Monitor(bundle, state=state, **LIMITS), Monitor(bundle, **LIMITS)
    stored = json.loads((FOLDER / "detector-summary.json").read_text())
    del stored["format_version"]
    assert_holds(dataclasses.asdict(resumed.summary()), stored)

    results = watched_results(bundle, LIMITS)
    resumed.update(results[600:])
    unbroken.update(results)
    found, expected = (
        [(alarm.what, alarm.row, alarm.until) for alarm in each.summary().alarms]
        for each in (resumed, unbroken)
    )
    assert found == expected and resumed.rows == 800 and max(each[2] for each in found) > 600


def test_a_monitors_summary_is_drawn(tmp_path):
    report(FOLDER / "detector-summary.json", tmp_path / "report.html")
    assert "detector.edgeuq" in (tmp_path / "report.html").read_text()
