"""Sources that are graphs already: ONNX, Optimum's folders, TorchScript and .pt2."""

import os
import shutil

import numpy as np
import onnx
import pytest
import torch

import edgeuq
from edgeuq import EdgeuqError
from edgeuq.bundle import open_bundle
from tests.blobs import blobs, sentences
from tests.export.guarantees import check_guarantees, check_rows_are_independent
from tests.models import mlp, quiet_export, transformer, word_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = blobs(7)[0]
ONE_ROW = (torch.tensor(ROWS[:1]),)


def save_onnx(model, path, **options):
    torch.onnx.export(model, ONE_ROW, path, dynamo=False, **options)


def save_training_onnx(model, path):
    training = torch.onnx.TrainingMode.TRAINING
    save_onnx(model.train(), path, training=training, do_constant_folding=False, opset_version=13)


SAVERS = {
    "scripted.pt": lambda model, path: torch.jit.script(model).save(path),
    "traced.pt": lambda model, path: torch.jit.trace(model, ONE_ROW).save(path),
    "program.pt2": lambda model, path: torch.export.save(torch.export.export(model, ONE_ROW), path),
    "with-dropout.onnx": save_training_onnx,
}


@pytest.mark.parametrize("name", SAVERS)
def test_dropout_survives_in_a_saved_graph(name, tmp_path):
    SAVERS[name](mlp().eval(), tmp_path / name)
    example = ROWS[0] if name.endswith(".pt") else None
    result = quiet_export(tmp_path / name, tmp_path / "m.edgeuq", example=example)
    assert [(s.name, s.rate) for s in open_bundle(result.path).manifest.encoders[0].sites] == [
        ("4", 0.3)
    ]
    model = mlp().eval()
    check_guarantees(result.path, model, ROWS, lambda row: model(torch.tensor(row)[None]))


def test_an_onnx_file_without_dropout(tmp_path):
    model = mlp().eval()
    save_onnx(model, tmp_path / "m.onnx")
    bundle = edgeuq.load(quiet_export(tmp_path / "m.onnx", tmp_path / "plain.edgeuq").path)
    assert bundle.methods == ("softmax",)
    with pytest.raises(EdgeuqError, match="--add-dropout"):
        bundle.score(ROWS, method="mc")

    result = quiet_export(tmp_path / "m.onnx", tmp_path / "added.edgeuq", add_dropout=0.3)
    model._modules = {k.replace("4", "added_dropout"): v for k, v in model._modules.items()}
    check_guarantees(result.path, model, ROWS, lambda row: model(torch.tensor(row)[None]))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).logits


def test_a_folder_laid_out_as_optimum_does(tmp_path):
    model, tokenizer = transformer("bert"), word_tokenizer()
    names = ["input_ids", "attention_mask", "token_type_ids"]

    def encode(texts):
        encoded = tokenizer(texts, return_tensors="pt", padding=True, return_token_type_ids=True)
        return tuple(encoded[name] for name in names)

    free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
    torch.onnx.export(
        Logits(model).eval(),
        encode(sentences([4, 9])),
        tmp_path / "model.onnx",
        output_names=["logits"],
        dynamic_shapes=[free] * 3,
        verbose=False,
    )
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    result = quiet_export(tmp_path, tmp_path / "m.edgeuq", add_dropout=0.1)
    texts = sentences([1, 4, 4, 20, 55])
    scores = edgeuq.load(result.path).score(texts)
    assert scores.labels == ("negative", "neutral", "positive")
    np.testing.assert_allclose(
        scores.samples[:, 0], model(*encode(texts)).logits.detach(), atol=1e-4
    )
    check_rows_are_independent(result.path, texts, "mc")


def test_a_graph_quantised_per_batch_is_refused(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    save_onnx(mlp().eval(), tmp_path / "m.onnx")
    quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    with pytest.raises(EdgeuqError, match="statistics of the whole batch"):
        quiet_export(tmp_path / "q.onnx", tmp_path / "m.edgeuq")


def test_large_weights_stay_outside_the_graph_file(tmp_path):
    result = quiet_export(mlp(width=1500), tmp_path / "m.edgeuq")
    files = open_bundle(result.path).manifest.files
    assert files["encoder.onnx"].size < 20_000 and files["encoder.onnx.data"].size > 9_000_000
    onnx.checker.check_model(result.path / "encoder.onnx")


def test_a_bundle_holds_no_path_of_the_exporting_machine(text_bundle):
    for path in text_bundle.iterdir():
        assert b"site-packages" not in path.read_bytes()
        assert str(text_bundle.parent).encode() not in path.read_bytes()


@pytest.mark.slow
def test_weights_over_2_gb(tmp_path):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16e9:
        pytest.skip("needs 16 GB of memory")
    table = torch.zeros(530_000, 1024)
    table[-5:] = torch.randn(5, 1024)
    layers = [torch.nn.Flatten(), torch.nn.Dropout(0.2), torch.nn.Linear(1024, 3)]
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(table), *layers).eval()
    ids = torch.arange(529_995, 530_000)[:, None]
    result = quiet_export(model, tmp_path / "m.edgeuq", example=ids)
    assert (result.path / "encoder.onnx.data").stat().st_size > 2**31
    samples = edgeuq.load(result.path).score(ids.numpy()).samples[:, 0]
    np.testing.assert_allclose(samples, model(ids).detach(), atol=1e-5)
    shutil.rmtree(result.path)
