"""`--device openvino`, against ONNX Runtime on the CPU."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest

import edgeuq
from edgeuq.bundle import open_bundle, seal
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.openvino_runner import OpenVinoRunner
from edgeuq.runtime.devices.session import Session
from tests.blobs import blobs, sentences
from tests.manual import ROOT
from tests.skips import needs_openvino
from tests.stored_bundles import NUMBERS, TEXT, retrained

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")
RELEASED = sorted((ROOT / "tests/released").glob("format-*/*.edgeuq"))
TOLERANCES = {"fp32": 1e-4, "fp16": 0.03, "int8": 0.03}
TEXTS = sentences([1, 2, 7, 7, 9, 14, 20, 30])


@pytest.fixture(autouse=True)
def installed():
    needs_openvino()


def on_both(bundle, **options):
    return [edgeuq.load(bundle, device=name, **options) for name in ("cpu", "openvino")]


@pytest.mark.parametrize("bundle", RELEASED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_every_stored_bundle_method_and_exit_agrees(bundle):
    manifest = edgeuq.load(bundle)._engine.bundle.manifest
    if manifest.table:  # its model is of trees
        with pytest.raises(edgeuq.DeviceError, match=r"has no ai\.onnx\.ml\.TreeEnsemble"):
            on_both(bundle)
        return
    rows = manifest.modality.made_up_rows(np.random.default_rng(0))[:12]
    for early_exit in {False, manifest.early_exit is not None}:
        models = on_both(bundle, early_exit=early_exit)
        for method in models[0].methods:
            right, found = (each.score(rows, method=method, raw=True) for each in models)
            name = "probabilities" if hasattr(right, "probabilities") else "prediction"
            tolerance = TOLERANCES[manifest.precision]
            np.testing.assert_allclose(getattr(found, name), getattr(right, name), 1e-3, tolerance)
            assert not early_exit or found.exit.tolist() == right.exit.tolist()


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("layer", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_layer_stops_at_each_rows_length(layer, gates, direction):
    ways, rng = 1 + (direction == "bidirectional"), np.random.default_rng(0)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        g (float[t, b, 4] x, int32[b] n) => (float[t, {ways}, b, 5] y, float[{ways}, b, 5] h) {{
        y, h = {layer}<hidden_size = 5, direction = "{direction}">(x, w, r, "", n) }}""")
    for name, width in (("w", 4), ("r", 5)):
        weights = rng.standard_normal((ways, gates * 5, width), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    feed = {"x": rng.standard_normal((6, 3, 4), np.float32), "n": np.int32([6, 2, 4])}
    sessions = (Session(model.SerializeToString(), find_device(n)) for n in ("cpu", "openvino"))
    for right, found in zip(*(each.run(feed, ["y", "h"]) for each in sessions), strict=True):
        np.testing.assert_allclose(found, right, atol=1e-5)


def test_a_file_in_streams_and_rows_from_threads_equal_each_row_alone(text_bundle):
    texts = sentences(np.random.default_rng(0).integers(20, 60, 200))
    cpu, model = on_both(text_bundle, threads=2)
    right = cpu.score(texts, method="mc").probabilities
    np.testing.assert_allclose(model.score(texts, method="mc").probabilities, right, atol=1e-4)
    with ThreadPoolExecutor(3) as pool:
        alone = pool.map(lambda text: model.score(text, method="mc").probabilities[0], texts[:40])
    np.testing.assert_allclose(list(alone), right[:40], atol=1e-4)


def test_it_is_a_snapshot_until_it_is_reloaded(copy_of, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(kept := tmp_path / "kept"))
    kept.mkdir()
    monkeypatch.setattr("tempfile.tempdir", None)
    texts, bundle = sentences([30] * 300), copy_of(TEXT)
    cpu, model = on_both(bundle, threads=2)
    before = cpu.score(texts).probabilities
    shutil.rmtree(bundle)
    for each in kept.iterdir():
        shutil.rmtree(each)
    np.testing.assert_allclose(model.score(texts).probabilities, before, atol=1e-4)
    seal(retrained(bundle), replace(open_bundle(bundle).manifest, self_check=None))
    assert model.reload() and cpu.reload() and model.device == "openvino"
    after = cpu.score(texts).probabilities
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_allclose(model.score(texts).probabilities, after, atol=1e-4)


def going_wrong(monkeypatch, change):
    run = OpenVinoRunner.run
    monkeypatch.setattr(OpenVinoRunner, "run", lambda *given: change(given, run))


def test_a_graph_that_the_stored_outputs_do_not_pass_through_is_checked_too(monkeypatch):
    def wrong_margins(given, run):
        results = zip(given[2], run(*given), strict=True)
        return [each + 3 * ("margin" in name) for name, each in results]

    going_wrong(monkeypatch, wrong_margins)
    edgeuq.load(TEXT, device="openvino")
    with pytest.raises(edgeuq.DeviceError, match=r"stage.* does not give the outputs"):
        edgeuq.load(TEXT, device="openvino", early_exit=True)


def test_a_device_that_reads_the_padding_is_refused(text_bundle, monkeypatch):
    def without_mask(given, run):
        runner, feed, *others = given
        ones = {name: np.ones_like(each) for name, each in feed.items() if "attention" in name}
        return run(runner, feed | ones, *others)

    going_wrong(monkeypatch, without_mask)
    with pytest.raises(edgeuq.DeviceError, match="depend on the others in its batch"):
        edgeuq.load(text_bundle, device="openvino")


def test_fp32_stays_fp32_and_fp16_returns_to_it_if_halves_fail(reduced, monkeypatch):
    assert edgeuq.load(NUMBERS, device="openvino")._engine.device.is_exact
    assert not edgeuq.load(reduced("fp16"), device="openvino")._engine.device.is_exact
    start = OpenVinoRunner.__init__

    def noting(runner, model, device, *others):
        start(runner, model, device, *others)
        runner.shift = 0 if device.is_exact else 9

    monkeypatch.setattr(OpenVinoRunner, "__init__", noting)
    going_wrong(monkeypatch, lambda given, run: [each + given[0].shift for each in run(*given)])
    right, found = (each.score(TEXTS).probabilities for each in on_both(reduced("fp16")))
    np.testing.assert_allclose(found, right, atol=0.01)


def test_trees_are_refused_with_the_operator_that_it_lacks(export_once):
    forests = pytest.importorskip("sklearn.ensemble")
    rows, classes = blobs(100)
    forest = forests.RandomForestClassifier(3, random_state=0).fit(rows, classes)
    bundle = export_once("three-trees", lambda: {"source": forest, "example": rows})
    with pytest.raises(edgeuq.DeviceError, match=r"has no .*TreeEnsemble.*device=\"cpu\""):
        edgeuq.load(bundle, device="openvino")


def test_its_telemetry_is_never_loaded(tmp_path):
    code = f"""
import sys, edgeuq
def refuse(event, arguments):
    if event.startswith(("socket.", "os.fork")):
        events.append(event)
        raise OSError(event)
events = []
sys.addaudithook(refuse)
edgeuq.load({str(TEXT)!r}, device="openvino").score("a fine film")
assert not events and not [name for name in sys.modules if name.startswith("openvino_telemetry")]
assert sys.modules["openvino"].convert_model
"""
    subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"HOME": str(tmp_path)}, check=True
    )
    assert not list(tmp_path.glob("intel*"))
