"""Fitted classification heads, from a data file to scores."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_head, fit_novelty
from edgeuq.uncertainty.metrics import auroc
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences
from tests.models import LABELS

METHODS = ("ensemble", "laplace", "bbb", "prior")
ROWS, CLASSES = blobs(1000, seed=5)


def far_rows(count, seed):
    """Where the model is surest of the class a, and has seen nothing."""
    return np.random.default_rng(seed).normal([7, 0, 0, 5], 1, (count, 4))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    write_blobs(folder / "train.csv", 600, seed=1)
    write_blobs(folder / "validation.csv", 400, seed=2)
    np.savetxt(folder / "ood.csv", far_rows(100, 3), "%f", ",", header="x1,x2,x3,x4", comments="")
    return folder


@pytest.fixture(scope="module")
def fitted(mlp_bundle, files):
    bundle = shutil.copytree(mlp_bundle, files / "fitted.edgeuq")
    for method in METHODS:
        ood = files / "ood.csv" if method == "prior" else None
        fit_head(method, files / "train.csv", bundle, ood=ood)
    return bundle


@pytest.mark.parametrize("method", METHODS)
def test_a_head_keeps_the_accuracy_and_doubts_far_rows(fitted, method):
    model = edgeuq.load(fitted)
    own, scores = (model.score(ROWS, method=each) for each in ("softmax", method))
    right = [np.mean(each.probabilities.argmax(axis=1) == CLASSES) for each in (own, scores)]
    assert right[1] > right[0] - 0.02
    assert scores.mutual_information.min() > 0
    far = model.score(far_rows(200, 4), method=method)
    if method == "prior":
        doubt = np.concatenate([scores.mutual_information, far.mutual_information])
        assert auroc(doubt, np.arange(1200) >= 1000) > 0.98
    else:
        spreads = [np.median(np.diff(each.samples).std(axis=1)) for each in (scores, far)]
        assert spreads[1] > 2 * spreads[0]


@pytest.mark.parametrize("method", METHODS)
def test_a_row_does_not_depend_on_its_batch(fitted, method):
    together = edgeuq.load(fitted).score(ROWS[:20], method=method)
    alone = edgeuq.load(fitted, max_batch_tokens=1).score(ROWS[7:8], method=method)
    np.testing.assert_allclose(alone.probabilities[0], together.probabilities[7], atol=1e-5)


def test_every_head_is_calibrated_and_scored_without_torch(fitted, files, copy_of):
    code = (
        "import sys; sys.modules.update(torch=None, onnx=None, onnx_ir=None); import edgeuq.fit\n"
        "from edgeuq.calibration import calibrate; calibrate(*sys.argv[1:])"
    )
    bundle = copy_of(fitted)
    subprocess.run([sys.executable, "-c", code, files / "validation.csv", bundle], check=True)
    for method in METHODS:
        sets = edgeuq.load(bundle).score(ROWS, method=method, coverage=0.9).set
        assert sets[np.arange(len(ROWS)), CLASSES].mean() == pytest.approx(0.9, abs=0.06)


def test_the_seed_decides_the_head(fitted, files, tmp_path):
    def graph_file(bundle):
        return open_bundle(bundle).manifest.heads["bbb"].graphs[0].file

    for seed in (0, 1):
        fit_head("bbb", files / "train.csv", fitted, seed=seed, output=tmp_path / str(seed))
    assert graph_file(tmp_path / "0") == graph_file(fitted) != graph_file(tmp_path / "1")


def test_refitting_drops_what_was_fitted_to_the_old_head(fitted, files, copy_of):
    bundle = copy_of(fitted)
    fit_novelty(files / "train.csv", bundle)
    calibrate(files / "validation.csv", bundle, method=["laplace", "bbb"])
    with pytest.warns(EdgeuqWarning, match="calibration of the earlier laplace head"):
        fit_head("laplace", files / "validation.csv", bundle)
    model = edgeuq.load(bundle)
    assert model.score(ROWS, method="bbb", measure="hybrid").calibrated
    with pytest.raises(EdgeuqError, match="not calibrated"):
        model.score(ROWS, method="laplace", coverage=0.9)
    with pytest.raises(EdgeuqError, match="edgeuq fit novelty"):
        model.score(ROWS, method="laplace", measure="hybrid", raw=True)
    assert len(list(bundle.glob("laplace-*.onnx"))) == 1
    with pytest.raises(EdgeuqError, match=r"400 of the 400 rows .* as training rows"):
        calibrate(files / "validation.csv", bundle, method="laplace")


def test_a_missing_method_names_the_command_that_fits_it(mlp_bundle, files, copy_of, run_cli):
    copy_of(mlp_bundle)
    score = ("score", files / "validation.csv", "--method", "ensemble")
    assert "edgeuq fit ensemble TRAIN" in run_cli(*score).stderr
    options = ("--members", 3, "--no-anchor", "--holdout", files / "validation.csv")
    assert "400 rows" in run_cli("fit", "ensemble", files / "train.csv", *options).stdout
    assert json.loads(run_cli(*score).stdout.splitlines()[0])["mutual_information"] > 0
    assert edgeuq.load().score(ROWS, method="ensemble").samples.shape == (1000, 3, 3)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("gaussian", {}, "classifies, so 'gaussian' cannot"),
        ("prior", {}, "ood=FILE"),
        ("ensemble", {"members": 1}, "from 2 to 100"),
        ("ensemble", {"output_kind": "value"}, "logits. or dirichlet"),
        ("laplace", {"ood": "ood.csv"}, "Only a Dirichlet"),
        ("laplace", {}, "no labels"),
    ],
)
def test_what_cannot_be_fitted_is_refused(mlp_bundle, files, method, options, message):
    with pytest.raises(EdgeuqError, match=message):
        fit_head(method, files / "ood.csv", mlp_bundle, **options)


@pytest.mark.parametrize(
    ("architecture", "inputs"), [("roberta", ("view.last",)), ("gpt2", ("view.last", "samples"))]
)
def test_laplace_is_centred_on_the_model_wherever_its_last_view_lies(
    architecture, inputs, transformer_bundle, copy_of, tmp_path
):
    """RoBERTa's lies in the exported head. GPT-2's is a mean, so its outputs are read too."""
    bundle = copy_of(transformer_bundle(architecture))
    texts = sentences([4, 7, 11] * 70)
    lines = [f"{text},{LABELS[at % 3]}" for at, text in enumerate(texts)]
    (tmp_path / "train.csv").write_text("\n".join(["text,label", *lines]))
    fit_head("laplace", tmp_path / "train.csv", bundle)
    assert open_bundle(bundle).manifest.heads["laplace"].graphs[0].inputs == inputs
    model, new = edgeuq.load(bundle), sentences([3, 5, 20], seed=1)
    centres = model.score(new, method="laplace").samples.mean(axis=1)
    np.testing.assert_allclose(centres, model.score(new).samples[:, 0], atol=1e-3)
