import csv
import dataclasses
import json
import shlex
import shutil
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bench import bench
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_exits, fit_novelty
from edgeuq.runtime.devices.session import Session
from tests.blobs import leaning_texts
from tests.models import quiet_export, save_trained_bert

AGREEMENT = 0.9


def texts(rows, seed):
    return leaning_texts(rows, seed)[0]


def write(path, rows, labels=None):
    with path.open("w", newline="") as stream:
        columns = [["text", *rows]] + ([] if labels is None else [["label", *labels]])
        csv.writer(stream).writerows(zip(*columns, strict=True))
    return path


def quiet_fit(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):
        return fit_exits(*arguments, **{"agreement": AGREEMENT} | options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Data files, and `plain.edgeuq`: a BERT of four blocks that has learnt to weigh words."""
    folder = tmp_path_factory.mktemp("exits")
    quiet_export(save_trained_bert(folder / "bert"), folder / "plain.edgeuq")
    write(folder / "train.csv", texts(600, 1))
    write(folder / "holdout.csv", texts(400, 2))
    return folder


@pytest.fixture(scope="module")
def fitted(folder):
    """Writes `staged.edgeuq`."""
    files = {"holdout": folder / "holdout.csv", "output": folder / "staged.edgeuq"}
    return quiet_fit(folder / "train.csv", folder / "plain.edgeuq", agreement=0.98, **files)


@pytest.fixture
def staged(fitted, folder):
    return folder / "staged.edgeuq"


def assert_rows_are_independent(bundle, rows, tolerance, **options):
    model = edgeuq.load(bundle, early_exit=True)
    together = model.score(rows, **options)
    alone = [model.score(rows[at : at + 1], **options) for at in range(len(rows))]
    assert len(set(together.exit)) > 1
    assert together.exit.tolist() == [each.exit[0] for each in alone]
    probabilities = np.concatenate([each.probabilities for each in alone])
    np.testing.assert_allclose(together.probabilities, probabilities, atol=tolerance)


def test_the_stored_stages_do_what_the_fit_tested(fitted, staged):
    rows = texts(400, 2)
    early, full = edgeuq.load(staged, early_exit=True).score(rows), edgeuq.load(staged).score(rows)
    assert np.mean(early.prediction == full.prediction) == pytest.approx(fitted.held_out_agreement)
    assert 0.98 < fitted.held_out_agreement < 1
    assert {blocks: np.mean(early.exit == blocks) for blocks in fitted.leaving} == fitted.leaving
    assert len(fitted.leaving) > 2 and early.exit.mean() < 3
    deep = early.exit == 4
    np.testing.assert_allclose(early.samples[deep], full.samples[deep], atol=1e-5)


def test_an_exit_is_as_sure_as_the_full_model_of_the_rows_that_leave_there(staged):
    scores = [edgeuq.load(staged, early_exit=on).score(texts(400, 2)) for on in (False, True)]
    full, early = (np.ptp(np.sort(each.samples[:, 0])[:, -2:], axis=1) for each in scores)
    first = scores[1].exit == scores[1].exit.min()
    assert np.median(full[first] / early[first]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_a_row_does_not_depend_on_its_batch(staged, method):
    assert_rows_are_independent(staged, texts(150, 3), 1e-5, method=method)


def test_mc_leaves_where_softmax_does_and_varies_at_every_exit(staged):
    model, rows = edgeuq.load(staged, early_exit=True), texts(200, 4)
    plain, sampled = model.score(rows), model.score(rows, method="mc", k=8, dropout_rate=0.5)
    assert (plain.exit == sampled.exit).all()
    assert sampled.samples.shape == (200, 8, 3) and (sampled.mutual_information > 0).all()
    early = plain.exit < 4  # a linear layer, under masks that keep each unit equally often
    np.testing.assert_allclose(sampled.samples.mean(1)[early], plain.samples[early, 0], atol=1e-4)


def test_finished_rows_leave_the_batch_and_only_one_encoder_is_opened(staged, monkeypatch):
    seen, run = {}, Session.run

    def counting(session, feed, outputs, **options):
        name = session._name.split("-")[0]
        seen[name] = seen.get(name, 0) + len(next(iter(feed.values())))
        return run(session, feed, outputs, **options)

    monkeypatch.setattr(Session, "run", counting)
    model = edgeuq.load(staged, early_exit=True)
    exits = model.score(texts(200, 5)).exit
    blocks = [0, *(each.block for each in open_bundle(staged).manifest.early_exit.exits)]
    for number, block in enumerate(blocks, 1):
        assert seen[f"stage{number}"] == (exits > block).sum()
    assert "encoder.onnx" not in model._engine._sessions
    assert set(edgeuq.load(staged)._engine._sessions) == {"encoder.onnx", "head.onnx"}


def test_the_plain_path_is_untouched_and_no_weight_is_stored_twice(folder, staged):
    before, after = open_bundle(folder / "plain.edgeuq"), open_bundle(staged)
    assert before.weights_id == after.weights_id
    results = [edgeuq.load(each.folder).score(texts(20, 6)).fields() for each in (before, after)]
    np.testing.assert_equal(*results)

    def initializers(file):
        return onnx.load(staged / file, load_external_data=False).graph.initializer

    shared = {each.name: each for each in initializers("encoder.onnx") if each.external_data}
    stages = after.manifest.early_exit.stages
    found = [each for stage in stages for each in initializers(stage.file) if each.name in shared]
    assert len(found) == len(shared) > 20
    assert all(each.external_data == shared[each.name].external_data for each in found)


def test_scoring_and_calibrating_need_no_torch(staged, copy_of, tmp_path):
    rows = texts(100, 7)
    data = write(tmp_path / "labelled.csv", rows, edgeuq.load(staged).score(rows).prediction)
    program = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnx_ir=None, transformers=None)\n"
        "from edgeuq.cli import main; main()"
    )
    options = [data, "-b", copy_of(staged)]

    def run(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    assert run("calibrate", *options, "--early-exit").returncode == 0
    assert '"exit"' in run("score", *options, "--early-exit").stdout
    assert 'pip install ".[export]"' in run("fit", "exits", *options).stderr


def test_a_calibration_belongs_to_the_exits_that_it_saw(folder, staged, copy_of, tmp_path, run_cli):
    bundle, rows = copy_of(staged), texts(3000, 8)
    truth = edgeuq.load(bundle).score(rows).prediction
    truth[::5] = np.roll(truth, 1)[::5]
    data = write(tmp_path / "DATA", rows[:1500], truth[:1500]).rename("labelled.csv")
    calibrate(data, bundle)
    refused = run_cli("score", data, "--early-exit", "--coverage", 0.9).stderr
    remedy = shlex.split(refused.partition("with: edgeuq")[2].replace("DATA", str(data)))
    assert run_cli(*remedy).exit_code == 0
    scores = edgeuq.load(bundle, early_exit=True).score(rows[1500:], coverage=0.9)
    covered = scores.set[np.array(scores.labels) == truth[1500:, None]]
    assert covered.mean() == pytest.approx(0.9, abs=0.03)

    held_out = write(tmp_path / "seen.csv", texts(400, 2), truth[:400])
    with pytest.warns(EdgeuqWarning, match="`fit exits` used 400 of these rows"):
        calibrate(held_out, bundle, early_exit=True)

    printed = run_cli("fit", "exits", folder / "train.csv", "--agreement", AGREEMENT)
    assert "on 150 held-out rows" in printed.stdout and "--holdout NEW_ROWS" in printed.stdout
    assert "Expect no speed-up" in printed.stderr  # a call takes longer than this model does
    assert edgeuq.load(bundle).score(rows[:1]).calibrated
    with pytest.raises(EdgeuqError, match="not calibrated"):
        edgeuq.load(bundle, early_exit=True).score(rows[:1], coverage=0.9)
    manifest = open_bundle(bundle).manifest
    assert [part.kind for part in manifest.parts] == ["calibration", "calibration", "exits"]
    assert {path.name for path in bundle.iterdir()} == {"manifest.json", *manifest.files}
    assert not manifest.files.keys() >= open_bundle(staged).manifest.files.keys()


def test_what_needs_the_full_depth_is_refused(folder, staged, copy_of):
    bundle = copy_of(staged)
    fit_novelty(folder / "holdout.csv", bundle)
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["heads"]["laplace"] = manifest["heads"]["mc"]
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    model = edgeuq.load(bundle, early_exit=True)
    assert model.methods == ("softmax", "mc")
    assert not {"novelty", "energy"} & model.score("a film").fields().keys()
    for options in ({"measure": "novelty"}, {"measure": "energy"}, {"method": "laplace"}):
        with pytest.raises(EdgeuqError, match="leave out early_exit=True"):
            model.score("a film", **options)


def test_the_bench_shows_it_as_one_more_method(staged, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeuq.bench.cost.latency._SECONDS", 0)
    rows = texts(300, 9)
    data = write(tmp_path / "test.csv", rows, edgeuq.load(staged).score(rows).prediction)
    full, early = bench(data, staged, method="softmax").runs[0].methods
    assert (full.name, early.name) == ("softmax", "softmax early-exit")
    assert early.options[-1] == "--early-exit" and early.footprint is not None
    answers = [edgeuq.load(staged, early_exit=on).score(rows).prediction for on in (False, True)]
    assert full.raw.metrics["accuracy"].value == 1
    assert 1 > early.raw.metrics["accuracy"].value == pytest.approx(np.mean(np.equal(*answers)))


def test_int8_with_dropout_in_its_last_block(folder, tmp_path):
    bundle = tmp_path / "int8.edgeuq"
    quiet_export(folder / "bert", bundle, precision="int8", sample="blocks:1")
    quiet_fit(folder / "train.csv", bundle, holdout=folder / "holdout.csv", agreement=0.99)
    rows = texts(150, 10)
    assert_rows_are_independent(bundle, rows, 1e-3, method="mc")
    assert edgeuq.load(bundle, early_exit=True).score(rows).exit.max() == 4


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)

    def forward(self, maps):
        return maps + 0.3 * self.second(self.first(maps).relu())


def test_blocks_of_convolutions(tmp_path):
    torch.manual_seed(0)
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2, bias=False)]
    model = nn.Sequential(nn.Conv2d(2, 8, 1), *(Residual() for _ in range(3)), *pooling).eval()
    model[-1].weight.data *= 30
    rng = np.random.default_rng(0)
    rows = (rng.normal(0, 3, (700, 2, 1, 1)) + rng.normal(size=(700, 2, 5, 4))).astype(np.float32)
    bundle = tmp_path / "cnn.edgeuq"
    quiet_export(model, bundle, example=rows[:4])
    np.save(tmp_path / "rows.npy", rows[:600])
    assert quiet_fit(tmp_path / "rows.npy", bundle, agreement=0.97).leaving[3] < 0.5
    assert_rows_are_independent(bundle, rows[600:], 1e-5)


def test_refusals_name_the_cause(folder, mlp_bundle, run_cli, tmp_path):
    train, plain = folder / "train.csv", folder / "plain.edgeuq"
    few = write(tmp_path / "few.csv", texts(113, 11))
    for arguments, cause in [
        (("fit", "exits", train, "-b", mlp_bundle), "has no repeated blocks"),
        (("fit", "exits", train, "-b", plain, "--holdout", few), "needs 114 to hold out"),
        (("fit", "exits", train, "-b", plain, "--holdout", train), "there are 600 and 0"),
        (("score", train, "-b", plain, "--early-exit"), "edgeuq fit exits"),
        (("bench", "-b", plain, "--early-exit"), "edgeuq fit exits"),
    ]:
        done = run_cli(*arguments)
        assert done.exit_code == 1 and cause in done.stderr, done.stderr


def test_a_manifest_whose_stages_do_not_join_is_refused(staged, tmp_path):
    bundle = shutil.copytree(staged, tmp_path / "broken.edgeuq")
    manifest = dataclasses.asdict(open_bundle(bundle).manifest)
    manifest["early_exit"]["exits"][0]["carried"] = {}
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(EdgeuqError, match="reads what nothing provides"):
        edgeuq.load(bundle)
