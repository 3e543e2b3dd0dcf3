"""int8 and fp16."""

import dataclasses
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edgeuq
from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle, seal
from edgeuq.export import export
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.uncertainty.samplers import Sampling
from tests.blobs import EXAMPLE_TEXTS as TEXTS
from tests.blobs import blobs
from tests.export.guarantees import check_rows_are_independent
from tests.models import mlp, quiet_export, trained_mlp

TOLERANCE = {"int8": 1e-3, "fp16": 1e-2}


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_it_is_close_to_fp32_says_how_close_and_rows_are_independent(
    reduced, text_bundle, precision
):
    bundle = reduced(precision)
    full, found = (edgeuq.load(b).score(TEXTS).probabilities for b in (text_bundle, bundle))
    change = np.abs(found - full).max(axis=1)
    assert 0 < change.max() < {"int8": 0.03, "fp16": 0.005}[precision]
    checks = open_bundle(bundle).manifest.checks
    assert checks["precision_mean_change"] == pytest.approx(change.mean(), abs=1e-4)
    assert checks["precision_agreement"] == np.mean(found.argmax(1) == full.argmax(1))
    check_rows_are_independent(bundle, TEXTS, "mc", TOLERANCE[precision])


def test_an_int8_row_ignores_padding_and_a_very_different_neighbour(reduced):
    engine = open_engine(open_bundle(reduced("int8")), LoadOptions("cpu"))

    def first_row(*texts):
        feed = engine.prepare(list(texts)).feed(slice(None))
        return engine.sample(engine.encode(feed), engine.method(Sampling()), 64, len(texts))[0]

    alone = first_row("a fine film")
    for neighbour in ("bad " * 14, "very " * 62):
        np.testing.assert_allclose(first_row("a fine film", neighbour), alone, atol=1e-5)


def test_int8_products_cannot_saturate(reduced):
    graph = onnx.load(reduced("int8") / "encoder.onnx").graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    products = [weights[n.input[1]] for n in graph.node if n.op_type == "MatMulIntegerToFloat"]
    assert len(products) == 13
    assert all(2 * 255 * int(np.abs(each).max()) < 2**15 for each in products)


def test_a_device_that_computes_int8_differently_is_refused(reduced, copy_of):
    bundle = open_bundle(copy_of(reduced("int8")))
    stored = dict(np.load(bundle.folder / "self-check.npz"))
    np.savez(bundle.folder / "self-check.npz", **stored | {"@outputs": stored["@outputs"] + 1})
    seal(bundle.folder, dataclasses.replace(bundle.manifest))
    with pytest.raises(EdgeuqError, match="does not give the outputs stored"):
        edgeuq.load(bundle.folder)


def test_int8_on_cuda_suggests_fp16(reduced):
    with pytest.raises(EdgeuqError, match="--precision fp16"):
        edgeuq.load(reduced("int8"), device="cuda")


@pytest.mark.parametrize(("precision", "share"), [("int8", 0.3), ("fp16", 0.55)])
def test_tables_convolutions_and_layers_all_shrink(precision, share, tmp_path):
    class Net(nn.Sequential):
        def forward(self, ids):
            return self[3](self[2](self[1](self[0](ids).transpose(1, 2)).relu().mean(2)).tanh())

    torch.manual_seed(0)
    model = Net(
        nn.Embedding(2000, 128), nn.Conv1d(128, 256, 3), nn.Linear(256, 256), nn.Linear(256, 2)
    )
    ids = torch.randint(2000, (20, 6))
    result = quiet_export(model, tmp_path / "m.edgeuq", example=ids, precision=precision)
    size = sum(path.stat().st_size for path in result.path.glob("*.onnx"))
    assert size < share * sum(4 * each.numel() for each in model.parameters())
    found = edgeuq.load(result.path).score(ids.numpy()).probabilities
    np.testing.assert_allclose(found, model(ids).softmax(1).detach(), atol=2e-3)


def test_generated_inputs_are_called_weak_evidence(tmp_path):
    with pytest.warns(EdgeuqWarning) as notes:
        export(trained_mlp(64), tmp_path / "m.edgeuq", precision="int8")
    assert any("weak evidence" in str(note.message) for note in notes)


def test_a_model_that_int8_would_ruin_is_refused(tmp_path):
    model = trained_mlp(64)
    # A huge weight on a unit that is always 0 changes nothing, but takes all of int8's range.
    model[0].weight.data[0], model[0].bias.data[0], model[2].weight.data[:, 0] = 0, -1, 1e3
    with pytest.raises(EdgeuqError, match=r"int8 changes this model too much.*--precision fp32"):
        quiet_export(model, tmp_path / "m.edgeuq", precision="int8", example=blobs(100)[0])
    with pytest.raises(EdgeuqError, match="no layer that int8 would make smaller"):
        quiet_export(mlp(width=8), tmp_path / "m.edgeuq", precision="int8")
    assert list(tmp_path.iterdir()) == []


def test_the_export_prints_the_agreement(reduced, run_cli):
    printed = run_cli("info", reduced("int8")).stdout
    assert re.search(r"8 example rows: [\d.]+% same labels, change in probability", printed)


@pytest.mark.gpu
def test_fp16_on_a_gpu_is_close_to_fp32_on_the_cpu(reduced, text_bundle, gpu):
    expected = edgeuq.load(text_bundle, device="cpu").score(TEXTS, method="mc").probabilities
    found = edgeuq.load(reduced("fp16"), device=gpu).score(TEXTS, method="mc").probabilities
    np.testing.assert_allclose(found, expected, atol=TOLERANCE["fp16"])
