"""The example page, in headless Chromium. `make test-web` runs this file; `make test` does not."""

import csv
import functools
import json
import os
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import edgeuq
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head
from edgeuq.pack import pack
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences
from tests.models import mlp, quiet_export, save_transformer
from tests.pack.reader import read_settings
from tests.pack.web import TOLERANCE, WEB, assert_same_outputs, tensors

TEXTS = [*sentences([1, 2, 5, 9, 20, 41, 62], seed=4), "unheard <b>of</b> 電影", *sentences([80])]

pytestmark = pytest.mark.filterwarnings("ignore::edgeuq.EdgeuqWarning")


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    for name in ("index.html", "page.js", "scorer.js", "node_modules"):
        (folder / name).symlink_to(WEB / name)
    return folder


@pytest.fixture
def browse(site, tmp_path):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install chromium, or set CHROMIUM to the browser's path"
    handler = functools.partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        url = f"http://127.0.0.1:{server.server_port}/"

        def run(**job):
            job |= {"chromium": chromium, "url": url, "screenshot": str(tmp_path / "page.png")}
            done = subprocess.run(
                ["node", WEB / "drive.js"], input=json.dumps(job), capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            seen = json.loads(done.stdout)
            assert all(each.startswith((url, f"blob:{url}")) for each in seen["requests"])
            return seen

        yield run
        server.shutdown()


def write_texts(path, texts, labels):
    with path.open("w", newline="") as stream:
        csv.writer(stream).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    return path


def assert_page_shows(shown, scores):
    expected = scores.fields()
    del expected["defer_reason"]  # which is part of the status
    doubts = {None: "", "uncertain": ", but too unsure: defer", "cut": ", but cut: defer"}
    answers = np.char.add(expected.pop("prediction"), [doubts[why] for why in scores.defer_reason])
    assert [each["status"] for each in shown] == answers.tolist()
    for name, values in expected.items():
        if name == "probabilities":
            found = [[each[name][label] for label in scores.labels] for each in shown]
        else:
            found = [each["fields"][name] for each in shown]
        found = np.reshape(found, values.shape)
        np.testing.assert_allclose(found, values, rtol=0, atol=TOLERANCE, err_msg=name)


def test_typed_text_scores_as_in_python(site, browse, tmp_path):
    labels = ["<img src=x onerror=alert(1)>", "neutral", "positive"]
    source = save_transformer("bert", tmp_path / "bert")
    bundle = quiet_export(source, tmp_path / "text.edgeuq", labels=labels).path
    rows = sentences(np.arange(600) % 40 + 1)
    # The model's own answers, but wrong for the tenth of rows of which it is least sure.
    raw = edgeuq.load(bundle).score(rows)
    unsure = raw.uncertainty > np.quantile(raw.uncertainty, 0.9)
    truth = np.where(unsure, raw.probabilities.argsort()[:, -2], raw.probabilities.argmax(axis=1))
    calibrate(write_texts(tmp_path / "rows.csv", rows, np.array(labels)[truth]), bundle)
    options = {"method": "mc", "k": 20, "coverage": 0.95, "max_error": 0.06}
    pack(site / "model.onnx", bundle, **options)

    texts = [rows[raw.uncertainty.argmax()], *TEXTS]
    scores = edgeuq.load(bundle).score(texts, **options)
    assert scores.defer.any() and not scores.defer.all()
    shown = browse(texts=texts)["texts"]
    assert_page_shows(shown, scores)
    assert "last 18 tokens" in shown[-1]["note"] and not any(each["note"] for each in shown[:-1])


def test_distilbert_scores_as_in_python(site, browse, sst2_bundle, data_folder, copy_of):
    calibrate(data_folder / "sst2/validation.csv", bundle := copy_of(sst2_bundle), method="mc")
    options = {"method": "mc", "k": 20, "coverage": 0.95, "max_error": 0.05}
    pack(site / "model.onnx", bundle, **options)
    texts = ["A fine film!", "Naïve, déjà vu… 電影 🙂 [SEP]", "so long " * 300, "not bad, not good"]
    assert_page_shows(browse(texts=texts)["texts"], edgeuq.load(bundle).score(texts, **options))


def test_missing_and_mixed_files_are_named(site, browse, text_bundle):
    assert "edgeuq pack -o" in browse()["status"]
    pack(site / "model.onnx", text_bundle)
    pack(site / "other.onnx", text_bundle, method="mc")
    (site / "other.onnx").replace(site / "model.onnx")
    assert "model.onnx does not match its settings" in browse()["status"]


def test_the_browser_has_every_operator(
    site, browse, tmp_path, copy_of, fitted, mlp_bundle, sampled_everywhere, reduced
):
    aps = copy_of(mlp_bundle)
    calibrate(write_blobs(tmp_path / "blobs.csv", 400), aps, sets="aps", per_class=True)
    value = quiet_export(mlp(outputs=1).eval(), tmp_path / "v.edgeuq", output_kind="value").path
    for step, seed in (("gaussian", 1), ("quantile", 1), ("calibrate", 2)):
        table = blobs(200, seed)[0] @ np.column_stack([np.eye(4), [1, 2, 0, -1]])
        np.savetxt(
            data := tmp_path / "v.csv", table, "%f", ",", header="a,b,c,d,target", comments=""
        )
        calibrate(data, value) if step == "calibrate" else fit_head(step, data, value)
    decisions = {"coverage": 0.9, "max_error": 0.09}
    cases = [
        *((fitted, {"method": m, **decisions}) for m in edgeuq.load(fitted).methods),
        (fitted, {"max_miss": {"a": 0.05}, "max_novelty": 0.9}),
        *((value, {"method": m, "coverage": 0.9}) for m in edgeuq.load(value).methods),
        (aps, {"method": "mc", "coverage": 0.9}),
        *(
            (each, {"method": "mc"})
            for each in (sampled_everywhere, reduced("int8"), reduced("fp16"))
        ),
    ]
    files, wanted = [], []
    for number, (bundle, options) in enumerate(cases):
        settings = read_settings(path := pack(site / f"{number}.onnx", bundle, **options).path)
        rows = TEXTS if settings["preprocess"]["kind"] == "text" else blobs(30, seed=6)[0]
        files.append({"url": settings["model"], "feed": tensors(path, rows)})
        wanted.append((settings["precision"], edgeuq.load(bundle).score(rows, **options)))

    for found, (precision, scores) in zip(browse(files=files)["files"], wanted, strict=True):
        assert_same_outputs(found, scores, None if precision == "fp32" else ["probabilities"])
