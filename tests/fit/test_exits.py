import csv
import dataclasses
import json
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from scipy.special import softmax
from torch import nn

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bench import read_results
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_exits, fit_novelty
from edgeuq.fit.exits.thresholds import Costs
from edgeuq.pack import pack
from edgeuq.runtime.devices.session import Session
from edgeuq.uncertainty.metrics import auroc
from tests.blobs import leaning_texts, sentences
from tests.hurrying import hurry_exits
from tests.models import VOCABULARY, quiet_export, save_trained_bert
from tests.pack.reader import assert_same_fields, read_settings, run_packed, text_feed
from tests.stored_bundles import TEXT

AGREEMENT = 0.9


def texts(rows, seed):
    return leaning_texts(rows, seed)[0]


def labelled(rows, seed):
    some, classes = leaning_texts(rows, seed)
    return some, np.array(["negative", "neutral", "positive"])[classes]


def write(path, rows, labels=None):
    with path.open("w", newline="") as stream:
        columns = [["text", *rows]] + ([] if labels is None else [["label", *labels]])
        csv.writer(stream).writerows(zip(*columns, strict=True))
    return path


def quiet_fit(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):
        return fit_exits(*arguments, **{"agreement": AGREEMENT} | options)


@pytest.fixture(scope="module", autouse=True)
def short_training():
    with pytest.MonkeyPatch.context() as patch:
        hurry_exits(patch)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Data files, and `plain.edgeuq`: a BERT of four blocks that has learnt to weigh words."""
    folder = tmp_path_factory.mktemp("exits")
    quiet_export(save_trained_bert(folder / "bert"), folder / "plain.edgeuq")
    write(folder / "train.csv", texts(600, 1))
    write(folder / "holdout.csv", *labelled(400, 2))
    return folder


@pytest.fixture(scope="module")
def fitted(folder):
    """Writes `staged.edgeuq`."""
    files = {"holdout": folder / "holdout.csv", "output": folder / "staged.edgeuq"}
    return quiet_fit(folder / "train.csv", folder / "plain.edgeuq", agreement=0.98, **files)


@pytest.fixture
def staged(fitted, folder):
    return folder / "staged.edgeuq"


@pytest.fixture(scope="module")
def guarded(fitted, folder):
    """The same with novelty, and then calibrated."""
    bundle = folder / "guarded.edgeuq"
    fit_novelty(texts(600, 1), folder / "staged.edgeuq", holdout=texts(400, 12), output=bundle)
    with warnings.catch_warnings(action="ignore", category=EdgeuqWarning):
        calibrate(labelled(1500, 13), bundle, early_exit=True, k=4)
    return bundle


UNFAMILIAR = [f"{text} xyzzy plugh" for text in sentences([25] * 60)] + ["a " * 30, "long " * 30]


def assert_rows_are_independent(bundle, rows, tolerance, **options):
    model = edgeuq.load(bundle, early_exit=True)
    together = model.score(rows, **options)
    alone = [model.score(rows[at : at + 1], **options) for at in range(len(rows))]
    assert len(set(together.exit)) > 1
    assert together.exit.tolist() == [each.exit[0] for each in alone]
    probabilities = np.concatenate([each.probabilities for each in alone])
    np.testing.assert_allclose(together.probabilities, probabilities, atol=tolerance)
    uncertainty = np.concatenate([each.uncertainty for each in alone])
    np.testing.assert_allclose(together.uncertainty, uncertainty, atol=10 * tolerance)


def test_the_stored_stages_do_what_the_fit_tested(fitted, staged):
    rows = texts(400, 2)
    early, full = edgeuq.load(staged, early_exit=True).score(rows), edgeuq.load(staged).score(rows)
    assert np.mean(early.prediction == full.prediction) == pytest.approx(fitted.held_out_agreement)
    assert 0.98 < fitted.held_out_agreement < 1
    assert {blocks: np.mean(early.exit == blocks) for blocks in fitted.leaving} == fitted.leaving
    assert len(fitted.leaving) > 2 and fitted.leaving[0] > 0.2 and early.exit.mean() < 2
    assert sorted([*fitted.leaving, *fitted.dropped]) == [0, 1, 2, 3, 4]
    deep = early.exit == 4
    assert (early.prediction[deep] == full.prediction[deep]).all()


def test_the_trade_is_what_scoring_gives(fitted, staged):
    rows, truth = labelled(400, 2)
    by_agreement = {trade.agreement: trade for trade in fitted.trades}
    for agreement in (None, 0.98):
        scores = edgeuq.load(staged, early_exit=bool(agreement)).score(rows)
        found = auroc(scores.uncertainty, scores.prediction != truth)
        assert by_agreement[agreement].error_auroc == pytest.approx(found, abs=1e-3)
    assert by_agreement[0.95].held_out_agreement < by_agreement[0.98].held_out_agreement
    assert 0.995 not in by_agreement  # which needs 460 rows


def test_the_students_dissent_lowers_the_confidence_of_later_answers(staged, copy_of):
    rows, bundle = texts(400, 2), copy_of(staged)
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["early_exit"]["threshold"] = 0
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    student = edgeuq.load(bundle, early_exit=True).score(rows)
    early, full = (edgeuq.load(staged, early_exit=on).score(rows) for on in (True, False))
    assert not student.exit.any()
    factors = (np.ptp(early.samples, axis=2) / np.ptp(full.samples, axis=2))[:, 0]
    dissents, deep = student.prediction != full.prediction, early.exit == 4
    assert np.exp(-0.35) < factors[deep & dissents].min()
    assert factors[deep & dissents].max() < np.exp(-0.35 / 2) < factors[deep & ~dissents].min() < 1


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
    blocks = [-1, *(each.block for each in open_bundle(staged).manifest.early_exit.exits)]
    for number, block in enumerate(blocks, 1):
        assert seen[f"stage{number}"] == (exits > block).sum()
    assert "encoder.onnx" not in model._engine.session.by_file
    assert set(edgeuq.load(staged)._engine.session.by_file) == {"encoder.onnx", "head.onnx"}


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
    assert len({each.name for each in found}) == len(shared) > 20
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
    bundle, rows = copy_of(staged), texts(2000, 8)
    truth = edgeuq.load(bundle).score(rows).prediction
    truth[::5] = np.roll(truth, 1)[::5]
    data = write(tmp_path / "DATA", rows[:1000], truth[:1000]).rename("labelled.csv")
    calibrate(data, bundle)
    refused = run_cli("score", data, "--early-exit", "--coverage", 0.9).stderr
    remedy = shlex.split(refused.partition("with: edgeuq")[2].replace("DATA", str(data)))
    assert run_cli(*remedy).exit_code == 0
    scores = edgeuq.load(bundle, early_exit=True).score(rows[1000:], coverage=0.9)
    covered = scores.set[np.array(scores.labels) == truth[1000:, None]]
    assert covered.mean() == pytest.approx(0.9, abs=0.04)

    with pytest.raises(EdgeuqError, match="as training rows"):
        calibrate(write(tmp_path / "seen.csv", texts(100, 1), truth[:100]), bundle, early_exit=True)

    printed = run_cli("fit", "exits", folder / "train.csv", "--agreement", AGREEMENT)
    assert "on 150 held-out rows" in printed.stdout and "--holdout NEW_ROWS" in printed.stdout
    assert "the student" in printed.stdout and "0.9 (stored)" in printed.stdout
    assert "With the model's labels" in printed.stdout and "has format" not in printed.stdout
    assert edgeuq.load(bundle).score(rows[:1]).calibrated
    with pytest.raises(EdgeuqError, match="not calibrated"):
        edgeuq.load(bundle, early_exit=True).score(rows[:1], coverage=0.9)
    manifest = open_bundle(bundle).manifest
    assert [part.kind for part in manifest.parts if "exits" in part.fitted_to] == ["exits"]
    assert {path.name for path in bundle.iterdir()} == {"manifest.json", *manifest.files}
    assert not manifest.files.keys() >= open_bundle(staged).manifest.files.keys()


def test_calibrating_puts_an_exit_that_is_too_sure_on_the_others_scale(staged, copy_of):
    bundle, rows = copy_of(staged), texts(4000, 14)
    raw = edgeuq.load(bundle, early_exit=True).score(rows)
    true_logits = raw.samples[:, 0] * np.where(raw.exit == 0, 0.2, 0.8)[:, None]
    noise = np.random.default_rng(0).gumbel(size=true_logits.shape)
    truth = np.array(raw.labels)[(true_logits + noise).argmax(axis=1)]
    calibrate((rows[:2000], truth[:2000]), bundle, method="softmax", early_exit=True)
    scores = edgeuq.load(bundle, early_exit=True).score(rows[2000:])
    assert (scores.prediction == raw.prediction[2000:]).all()
    np.testing.assert_allclose(scores.samples, raw.samples[2000:], atol=1e-5)
    by_student, chances = scores.exit == 0, softmax(true_logits[2000:], axis=1).max(axis=1)
    gaps = scores.confidence - chances
    assert abs(gaps[by_student].mean()) < 0.03 and abs(gaps[~by_student].mean()) < 0.1
    # A temperature alone would leave this at 1. The prior keeps it above the true 0.25.
    factors = np.ptp(np.log(scores.probabilities), axis=1) / np.ptp(scores.samples[:, 0], axis=1)
    assert 0.2 < factors[by_student].mean() / factors[~by_student].mean() < 0.6


def test_coverage_and_the_limit_on_errors_hold_across_the_exits(staged, copy_of):
    bundle, rows = copy_of(staged), texts(4000, 14)
    raw = edgeuq.load(bundle, early_exit=True).score(rows)
    noise = np.random.default_rng(0).gumbel(size=raw.probabilities.shape)
    truth = (1.5 * raw.samples[:, 0] + noise).argmax(axis=1)
    names = np.array(raw.labels)[truth]
    calibrate((rows[:2000], names[:2000]), bundle, method="softmax", early_exit=True)
    wrong = raw.prediction[2000:] != names[2000:]
    limit = 0.7 * wrong.mean()
    scores = edgeuq.load(bundle, early_exit=True).score(rows[2000:], coverage=0.9, max_error=limit)
    assert 0.1 < scores.defer.mean() < 0.9 and wrong[~scores.defer].mean() < limit
    assert scores.set[np.arange(2000), truth[2000:]].mean() == pytest.approx(0.9, abs=0.03)
    assert len(set(scores.exit)) > 1


def test_unfamiliar_rows_take_no_exit(staged, guarded):
    before, after = (edgeuq.load(each, early_exit=True) for each in (staged, guarded))
    assert (before.score(UNFAMILIAR).exit < 4).mean() > 0.3
    scores = after.score(UNFAMILIAR, max_novelty=0.95)
    assert (scores.exit == 4).all() and np.mean(scores.defer_reason == "novel") > 0.9

    rows = texts(2000, 15)
    unguarded, scores = before.score(rows), after.score(rows, max_novelty=0.9, max_error=0.2)
    moved = scores.exit != unguarded.exit
    assert 0 < moved.mean() < 0.15 and (scores.exit[moved] == 4).all()
    quartiles = np.quantile(scores.novelty, [0.25, 0.5, 0.75, 0.9])
    assert quartiles == pytest.approx([0.25, 0.5, 0.75, 0.9], abs=0.06)
    assert_rows_are_independent(guarded, rows[:40] + UNFAMILIAR[-4:], 1e-5, measure="hybrid")


def test_fitting_novelty_makes_an_early_exit_calibration_lapse(guarded, copy_of):
    bundle = copy_of(guarded)
    with pytest.warns(EdgeuqWarning, match="calibration for early_exit=True has lapsed"):
        fit_novelty(texts(300, 16), bundle)
    with pytest.raises(EdgeuqError, match="not calibrated"):
        edgeuq.load(bundle, early_exit=True).score("a film", coverage=0.9)
    kinds = sorted(part.kind for part in open_bundle(bundle).manifest.parts)
    assert kinds == ["exit-novelty", "exits", "novelty", *["training"] * 3]


def test_exits_that_are_timed_too_dear_are_dropped_and_new_ones_get_novelty(
    folder, guarded, copy_of, run_cli, monkeypatch
):
    costs = Costs(np.array([0, 0.3, 0.5, 0.8]), np.array([0.9, 0.01, 0.9, 0.9]))
    monkeypatch.setattr("edgeuq.fit.exits.study.time_exits", lambda *arguments: costs)
    monkeypatch.setattr("edgeuq.fit.exits.pipeline._TINY_WORK", 0)
    bundle, files = copy_of(guarded), (folder / "train.csv", "--holdout", folder / "holdout.csv")
    swapped, swap = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda a, b: swapped.append(b.name) or swap(a, b))
    lines = run_cli("fit", "exits", *files, "--agreement", 0.95).stdout.splitlines()
    assert swapped.count("manifest.json") == 1
    assert [line.split()[-2] for line in lines if line.endswith("dropped")] == ["0", "2", "3"]
    assert any(line.endswith("accepted") for line in lines)
    scores = edgeuq.load(bundle, early_exit=True).score(texts(50, 17) + UNFAMILIAR)
    assert set(scores.exit) == {1, 4} and (scores.exit[50:] == 4).all()
    assert auroc(scores.novelty, np.arange(len(scores)) >= 50) > 0.95


def test_the_exits_of_the_first_release_stay_without_novelty(copy_of):
    bundle, rows = copy_of(TEXT), texts(30, 18) + UNFAMILIAR
    before = edgeuq.load(bundle, early_exit=True).score(rows).fields()
    with pytest.warns(EdgeuqWarning) as caught:
        fit_novelty(texts(100, 19), bundle)
    assert any("Fit them again" in str(each.message) for each in caught)
    model = edgeuq.load(bundle, early_exit=True)
    np.testing.assert_equal(model.score(rows).fields(), before)
    with pytest.raises(EdgeuqError, match="edgeuq fit exits"):
        model.score(rows, max_novelty=0.9)


def test_what_needs_the_full_depth_is_refused():
    model = edgeuq.load(TEXT, early_exit=True)
    assert model.methods == ("softmax", "mc")
    assert not {"novelty", "energy"} & model.score("a film").fields().keys()
    for options in ({"measure": "novelty"}, {"measure": "energy"}, {"method": "laplace"}):
        with pytest.raises(EdgeuqError, match="leave out early_exit=True"):
            model.score("a film", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"raw": True},
        {"method": "mc", "k": 4, "coverage": 0.9, "max_error": 0.2, "max_novelty": 0.9},
    ],
)
def test_the_packed_cascade_gives_what_score_gives(guarded, tmp_path, options):
    path = pack(tmp_path / "model.onnx", guarded, early_exit=True, **options).path
    model, rows = edgeuq.load(guarded, early_exit=True), texts(60, 20) + UNFAMILIAR[-3:]
    exits = model.score(rows, **options).exit
    assert len(set(exits)) > 2
    easy = [row for row, depth in zip(rows, exits, strict=True) if not depth]
    for some in (rows, easy, rows[-1:]):
        assert_same_fields(run_packed(path, some), model.score(some, **options), 1e-4)


def test_the_packed_graph_runs_the_encoder_only_on_rows_that_go_on(staged, tmp_path):
    path, rows = pack(tmp_path / "model.onnx", staged, early_exit=True).path, texts(40, 21)
    exits = edgeuq.load(staged, early_exit=True).score(rows).exit
    easy = [row for row, depth in zip(rows, exits, strict=True) if not depth]
    for some, expected in ((easy, set()), (rows, {(exits > at).sum() for at in range(4)})):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = onnxruntime.InferenceSession(path, options)
        session.run(None, text_feed(tmp_path, read_settings(path), some))
        events = [
            each.get("args", {}) for each in json.loads(Path(session.end_profiling()).read_text())
        ]
        inputs = [e["input_type_shape"][0] for e in events if "Attention" in e.get("op_name", "")]
        assert {each["float"][0] for each in inputs} == expected - {0}
    words = [
        each for each in ir.load(path).graphs() for name in each.initializers if "word_emb" in name
    ]
    assert len(words) == 1


class WordCnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.vectors, self.filters = nn.Embedding(len(VOCABULARY), 8), nn.Conv1d(8, 8, 3)
        self.dropout, self.classes = nn.Dropout(0.2), nn.Linear(8, 2)

    def forward(self, ids):
        features = self.filters(self.vectors(ids).transpose(1, 2)).tanh().mean(2)
        return 20 * self.classes(self.dropout(features))


def test_a_text_model_without_blocks_is_exit_1(tmp_path):
    torch.manual_seed(1)
    model, bundle = WordCnn().eval(), tmp_path / "words.edgeuq"
    model.classes.bias.data -= model(torch.randint(4, len(VOCABULARY), (200, 9))).mean(0) / 20
    quiet_export(model, bundle, preprocess={"vocabulary": ["<unk>", "<pad>", *VOCABULARY[2:]]})
    fitted = quiet_fit(texts(900, 22), bundle, agreement=0.95)
    assert list(fitted.leaving) == [0, 1] and fitted.altered_rows > 0
    assert_rows_are_independent(bundle, texts(60, 23), 1e-4)
    path, rows = pack(tmp_path / "words.onnx", bundle, early_exit=True).path, sentences([7] * 30)
    assert_same_fields(
        run_packed(path, rows), edgeuq.load(bundle, early_exit=True).score(rows), 1e-4
    )


def test_the_bench_shows_it_as_one_more_method(staged, tmp_path, hurried, run_cli):
    rows = texts(300, 9)
    data = write(tmp_path / "test.csv", rows, edgeuq.load(staged).score(rows).prediction)
    printed = run_cli("bench", data, "-b", staged, "--method", "softmax", "-o", "r.json").stdout
    results = read_results("r.json")
    full, early = results.runs[0].methods
    exits = edgeuq.load(staged, early_exit=True).score(rows).exit
    assert {each.exit: each.rows for each in results.runs[0].exits if each.rows} == Counter(exits)
    assert re.search(rf"the student +0 +{np.sum(exits == 0)} +{np.mean(exits == 0):.1%}", printed)
    assert re.search("mean ms +p50 ms +p95 ms", printed)
    assert run_cli("report", "r.json", "-o", "r.html").exit_code == 0
    assert "the student" in Path("r.html").read_text()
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


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_blocks_of_convolutions(precision, tmp_path):
    torch.manual_seed(0)
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2, bias=False)]
    model = nn.Sequential(nn.Conv2d(2, 8, 1), *(Residual() for _ in range(3)), *pooling).eval()
    model[-1].weight.data *= 30
    rng = np.random.default_rng(0)
    rows = (rng.normal(0, 3, (700, 2, 1, 1)) + rng.normal(size=(700, 2, 5, 4))).astype(np.float32)
    bundle = tmp_path / "cnn.edgeuq"
    np.save(tmp_path / "rows.npy", rows[:600])
    quiet_export(model, bundle, example=tmp_path / "rows.npy", precision=precision)
    assert quiet_fit(tmp_path / "rows.npy", bundle, agreement=0.97).leaving[3] < 0.5
    assert_rows_are_independent(bundle, rows[600:], 1e-5)
    manifest = open_bundle(bundle).manifest
    assert manifest.early_exit.student is None
    stages = [
        onnx.load(bundle / s.file, load_external_data=False) for s in manifest.early_exit.stages
    ]
    operators = {node.op_type for stage in stages for node in stage.graph.node}
    assert ("QLinearConv" in operators, "Conv" in operators) == (
        precision == "int8",
        precision == "fp32",
    )
    full, early = (edgeuq.load(bundle, early_exit=on).score(rows) for on in (False, True))
    stayed = early.exit == 3
    assert stayed.any()
    np.testing.assert_allclose(early.probabilities[stayed], full.probabilities[stayed], atol=1e-5)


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
