"""Bundles built from known weights, so that NumPy can say what a bench must find."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeuq import bundle as stored
from edgeuq.bench import bench
from edgeuq.calibration import calibrate
from edgeuq.fit import fit_novelty
from edgeuq.modalities.modality import ModelInput
from edgeuq.modalities.tabular.preprocessor import NumberSettings
from edgeuq.uncertainty.samplers import Noise
from edgeuq.uncertainty.summary import Output
from tests.hurrying import hurry

LABELS = ("<script>alert(1)</script>", "a & $b$", "plain")
FIRST = np.random.default_rng(0).normal(size=(4, 16)).astype(np.float32)
LAST = np.random.default_rng(1).normal(size=(16, 3)).astype(np.float32)
OVERCONFIDENCE = 3

ENCODER = "g (float[b,4] x) => (float[b,16] h) { z = MatMul(x, w)  h = Tanh(z) }"
HEAD = """g (float[b,16] h, float[k,16] mask) => (float[b,k,n] y) <int64[1] one = {1}> {
    wide = Unsqueeze(h, one)  kept = Mul(wide, mask)  y = MatMul(kept, w) }"""


def _save_graph(text, weights, path):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, path)


@dataclasses.dataclass(frozen=True)
class Workshop:
    folder: Path
    labels = LABELS

    def logits(self, rows):
        return np.tanh(rows @ FIRST) @ LAST

    def bundle(self, name, last=LAST, *, dropout=True):
        folder = self.folder / name
        folder.mkdir(parents=True)
        _save_graph(ENCODER, FIRST, folder / "encoder.onnx")
        _save_graph(HEAD, last, folder / "head.onnx")
        noise = Noise(input="mask", key="drop", shape=(16,), rate=0.1)
        head = stored.HeadGraph(
            file="head.onnx", inputs=("h",), outputs=("y",), widest=16, noise=(noise,), work=0
        )
        stage = stored.Graph(file="encoder.onnx", inputs=("x",), outputs=("h",), widest=16, work=0)
        width = last.shape[1]
        output = Output(kind="logits" if width > 1 else "value", width=width)
        samplers = {"softmax": "none"} | ({"mc": "dropout"} if dropout else {})
        manifest = stored.Manifest(
            labels=LABELS[:width] if width > 1 else (),
            inputs=(ModelInput(name="x", role="values", dtype="float32", shape=("batch", 4)),),
            preprocess=NumberSettings(),
            encoders=(stored.Encoder(stages=(stage,), views={"last": "h"}),),
            heads={
                method: stored.Head(sampler=sampler, output=output, graphs=(head,))
                for method, sampler in samplers.items()
            },
        )
        stored.seal(folder, manifest)
        return folder

    def regressor(self, name):
        return self.bundle(name, LAST[:, :1])

    def two_classes(self, name):
        return self.bundle(name, LAST[:, :2])

    def rows(self, count, seed):
        """Rows, and labels for which the model's logits are too large by a known factor."""
        random = np.random.default_rng(seed)
        rows = random.normal(size=(count, 4)).round(4)
        noisy = self.logits(rows) / OVERCONFIDENCE + random.gumbel(size=(count, 3))
        return rows, noisy.argmax(axis=1)

    def file(self, name, rows, labels=None):
        table = rows if labels is None else np.column_stack([rows, labels])
        header = ",".join(["a", "b", "c", "d", "label"][: table.shape[1]])
        np.savetxt(self.folder / name, table, "%.9g", ",", header=header, comments="")
        return self.folder / name


@pytest.fixture
def workshop(tmp_path):
    return Workshop(tmp_path)


@pytest.fixture(scope="session")
def fitted(tmp_path_factory):
    """A folder with a calibrated bundle that knows novelty, its data, and its results."""
    workshop = Workshop(tmp_path_factory.mktemp("fitted"))
    bundle = workshop.bundle("it's <b>.edgeuq")
    fit_novelty(workshop.file("train.csv", *workshop.rows(600, 1)), bundle)
    calibrate(workshop.file("calibration.csv", *workshop.rows(1000, 2)), bundle)
    data = workshop.file("test.csv", *workshop.rows(500, 3))
    ood = workshop.file("ood.csv", 10 * workshop.rows(100, 4)[0])
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        output = workshop.folder / "results.json"
        results = bench(data, bundle, ood=ood, output=output, device="cpu", max_error=0.3)
    return workshop, bundle, results
