"""Packed files, read without edgeuq, against `score` on rows that the check never saw."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.pack import assembly, pack
from edgeuq.pack.tasks.classification import LogitsNodes
from tests.blob_files import write_blobs
from tests.blobs import blobs, sentences
from tests.models import LABELS, mlp, quiet_export
from tests.pack.reader import assert_same_fields, read_settings, run_feed, run_packed

ROWS = np.concatenate([blobs(200, seed=7)[0], 4 * blobs(20, seed=8)[0]])
TEXTS = ["", *sentences([1, 2, 9, 33, 62, 90], seed=3)]
DECISIONS = {"coverage": 0.98, "max_error": 0.09}

pytestmark = pytest.mark.filterwarnings("ignore:.*(texts were cut|are read in that order)")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def agrees(file):
    def check(bundle, rows, tolerance=1e-5, **options):
        pack(file, bundle, force=True, **options)
        found = run_packed(file, rows)
        assert_same_fields(found, edgeuq.load(bundle).score(rows, **options), tolerance)
        return found

    return check


@pytest.mark.parametrize("method", ["softmax", "mc", "ensemble", "laplace", "bbb", "prior"])
def test_every_method_gives_the_fields_of_score(fitted, agrees, method):
    found = agrees(fitted, ROWS, 5e-5, method=method, **DECISIONS)
    assert 0 < found["defer"].mean() < 1 < found["set"].sum(axis=1).max()


@pytest.mark.parametrize("measure", ["mutual-information", "dropout-entropy", "energy", "hybrid"])
def test_deferral_follows_the_measure(fitted, agrees, measure):
    found = agrees(fitted, ROWS, 5e-5, method="mc", measure=measure, max_error=0.09)
    assert 0 < found["defer"].mean() < 1


@pytest.mark.parametrize("k", [1, 7, 8, 100])
def test_sampling_options_choose_the_masks(fitted, agrees, k):
    agrees(fitted, ROWS, 5e-5, method="mc", k=k, seed=5, dropout_rate=0.5, raw=True)


@pytest.mark.parametrize("sets", [{"sets": "aps"}, {"sets": "aps", "per_class": True}, {}])
def test_set_rules(mlp_bundle, copy_of, tmp_path, agrees, sets):
    calibrate(write_blobs(tmp_path / "rows.csv", 300), bundle := copy_of(mlp_bundle), **sets)
    assert agrees(bundle, ROWS, coverage=0.6, keep_top=True)["set"].any(axis=1).all()
    agrees(bundle, ROWS, coverage=0.95)


@pytest.mark.parametrize("method", ["softmax", "mc"])
def test_masks_over_tokens_serve_any_batch_and_length(sampled_everywhere, agrees, file, method):
    together = agrees(sampled_everywhere, TEXTS, method=method, k=9)
    alone = run_packed(file, TEXTS[3:4])
    np.testing.assert_allclose(alone["probabilities"], together["probabilities"][3:4], atol=1e-5)


def test_text_with_novelty_is_a_plain_valid_file(text_bundle, copy_of, tmp_path, agrees, file):
    (tmp_path / "train.txt").write_text("\n".join(sentences([8] * 200)))
    fit_novelty(tmp_path / "train.txt", bundle := copy_of(text_bundle))
    agrees(bundle, [*TEXTS, ("a fine film", "dull")], 5e-5, method="mc", measure="novelty")

    model = onnx.load(file, load_external_data=False)
    onnx.checker.check_model(model, full_check=True)
    assert not any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer))
    assert onnx.TensorProto.DOUBLE not in {each.data_type for each in model.graph.initializer}
    session = onnxruntime.InferenceSession(file)
    assert {each.shape[0] for each in (*session.get_inputs(), *session.get_outputs())} == {"batch"}
    metadata, settings = session.get_modelmeta().custom_metadata_map, read_settings(file)
    assert json.loads(metadata["labels"]) == LABELS == settings["labels"]
    assert json.loads(metadata["edgeuq"]) | {"sha256": settings["sha256"]} == settings


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 1e-4), ("fp16", 1e-2)])
def test_reduced_precision(reduced, agrees, precision, tolerance):
    agrees(reduced(precision), TEXTS, tolerance, method="mc")


def test_an_ensemble_of_whole_models(tmp_path, agrees):
    members = [mlp().eval(), mlp(width=16).eval()]
    bundle = quiet_export(members, tmp_path / "members.edgeuq").path
    fit_novelty(write_blobs(tmp_path / "train.csv", 200, labelled=False), bundle)
    for method in ("ensemble", "mc"):
        assert agrees(bundle, ROWS, 5e-5, method=method)["mutual_information"].min() > 0


def test_regression_gives_its_interval_from_scaled_features(tmp_path, agrees, file):
    scaling = {"mean": [1, 2, 3, 4], "std": [2, 2, 1, 3], "target_mean": 50, "target_std": 4}
    bundle = tmp_path / "value.edgeuq"
    quiet_export(mlp(outputs=1).eval(), bundle, output_kind="value", preprocess=scaling)
    assert list(agrees(bundle, ROWS)) == ["prediction"]
    rows = np.column_stack([ROWS, 50 + ROWS[:, 0]])
    np.savetxt(tmp_path / "rows.csv", rows, "%f", ",", header="a,b,c,d,target", comments="")
    calibrate(tmp_path / "rows.csv", bundle)
    found = agrees(bundle, ROWS, method="mc", coverage=0.9)
    assert (found["lower"] < found["prediction"]).all() and read_settings(file)["labels"] == []


def test_a_row_that_is_not_finite_is_marked_and_deferred(fitted, file):
    (name,) = pack(file, fitted, method="mc", **DECISIONS).inputs
    found = run_feed(file, {name: np.array([[3e38, -3e38, 3e38, np.inf], [4, 0, 0, 0]], "f4")})
    assert np.isnan(found["probabilities"][0]).all() and np.isnan(found["uncertainty"][0])
    assert found["defer"].tolist() == [True, False]
    assert found["set"].tolist() == [[True] * 3, [True, False, False]]


@pytest.mark.parametrize(
    ("field", "fault"),
    [
        ("confidence", property(lambda nodes: nodes.mean.max(2) * 1.002)),
        ("covering", lambda nodes, *rule: {"set": nodes.is_top}),
    ],
)
def test_a_graph_that_differs_from_score_is_not_written(fitted, file, monkeypatch, field, fault):
    monkeypatch.setattr(LogitsNodes, field, fault)
    with pytest.raises(EdgeuqError, match=r"`(confidence|set)` differs from score"):
        pack(file, fitted, coverage=0.99)
    assert not list(file.parent.iterdir())


@pytest.mark.parametrize(
    ("limit", "cause"), [("MAX_FILE_BYTES", "over 2 GB"), ("MAX_MASK_BYTES", "up to 64 tokens")]
)
def test_what_is_too_large_is_refused(sampled_everywhere, file, monkeypatch, limit, cause):
    monkeypatch.setattr(assembly, limit, 10_000)
    with pytest.raises(EdgeuqError, match=cause):
        pack(file, sampled_everywhere, method="mc")


class RootOfEnergy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.Linear(4, 1)

    def forward(self, std):
        return self.last(std.sqrt())


def test_positive_rows_a_coarse_target_and_an_input_named_as_a_field(tmp_path, agrees, file):
    rows, bundle = np.abs(ROWS), tmp_path / "root.edgeuq"
    scaling = {"target_mean": 1e9, "target_std": 2}
    quiet_export(
        RootOfEnergy(),
        bundle,
        example=rows,
        output_kind="value",
        preprocess=scaling,
        add_dropout=0.1,
    )
    with pytest.warns(EdgeuqWarning, match="steps of 64"):
        agrees(bundle, rows)
    with pytest.raises(EdgeuqError, match="an input named 'std'"):
        pack(file, bundle, method="mc", force=True)


def test_packing_imports_no_torch(fitted, file):
    code = "import sys; from edgeuq.pack import pack; pack(*sys.argv[1:], method='laplace'); "
    code += "assert not {'torch', 'transformers', 'onnxscript'} & set(sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, file, fitted], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")  # nor does ONNX Runtime warn of the graph
