"""ONNX as scikit-learn, Keras and PyTorch's older exporter write it."""

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
from PIL import Image
from skl2onnx import to_onnx
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from torch import nn

from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle
from edgeuq.export import export
from tests.blobs import blobs
from tests.export.by_hand import exported, flat_classifier, logits, run_graph, save_graph

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, CLASSES = blobs(90)
NAMES = np.array(["ok", "worn", "broken"])[CLASSES]


def converted(estimator, folder, targets, rows=ROWS, **options):
    estimator.fit(rows, targets)
    onnx.save(to_onnx(estimator, rows[:1], options=options or None), folder / "m.onnx")
    return folder / "m.onnx"


@pytest.mark.parametrize(
    ("estimator", "targets", "options"),
    [
        (LogisticRegression(), NAMES, {}),
        (LogisticRegression(), NAMES, {"zipmap": False}),
        (LogisticRegression(), np.where(CLASSES, 7, 30), {}),
        (OneVsRestClassifier(LogisticRegression()), NAMES, {}),
        (
            make_pipeline(StandardScaler(), MLPClassifier(8, random_state=0)),
            NAMES,
            {"zipmap": False},
        ),
        (RandomForestClassifier(5, random_state=0), NAMES, {}),
        (GradientBoostingClassifier(n_estimators=4), NAMES == "ok", {}),
        (CalibratedClassifierCV(SVC(), ensemble=False), CLASSES % 2, {}),
    ],
    ids=["zipmap", "plain", "two", "one against the rest", "pipeline", "forest", "boosted", "svc"],
)
def test_scikit_learn_equals_predict_proba_under_its_own_names(
    estimator, targets, options, tmp_path
):
    targets = targets.astype(int) if targets.dtype == bool else targets
    result, model = exported(converted(estimator, tmp_path, targets, **options), tmp_path)
    rows = blobs(40, seed=5)[0]
    assert model.labels == tuple(map(str, estimator.classes_))
    np.testing.assert_allclose(
        model.score(rows).probabilities, estimator.predict_proba(rows), atol=1e-5
    )
    assert not any("--labels" in line for line in result.assumed)


def test_a_linear_model_keeps_its_logits_and_has_a_last_layer(tmp_path):
    estimator = LogisticRegression()
    result, model = exported(converted(estimator, tmp_path, NAMES), tmp_path, add_dropout=0.1)
    np.testing.assert_allclose(logits(model, ROWS), estimator.decision_function(ROWS), atol=1e-4)
    assert "last" in open_bundle(result.path).manifest.encoders[0].views


def test_a_scikit_learn_regressor(tmp_path):
    estimator = make_pipeline(StandardScaler(), Ridge())
    path = converted(estimator, tmp_path, ROWS[:, 0] * 3 + 1)
    scores = exported(path, tmp_path, output_kind="value")[1].score(ROWS)
    np.testing.assert_allclose(scores.prediction, estimator.predict(ROWS), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"output_kind": "logits"}])
@pytest.mark.parametrize("targets", [CLASSES % 2, NAMES], ids=["two", "three"])
def test_a_support_vector_machine_without_probabilities_is_refused(targets, options, tmp_path):
    with pytest.raises(EdgeuqError, match=r"not probabilities.*CalibratedClassifierCV"):
        exported(converted(SVC(), tmp_path, targets, zipmap=False), tmp_path, **options)


def test_scores_are_read_as_logits_only_if_they_give_the_graphs_own_label(tmp_path):
    estimator = LinearSVC()
    result, model = exported(path := converted(estimator, tmp_path, NAMES), tmp_path)
    assert list(model.score(ROWS).prediction) == list(estimator.predict(ROWS))
    assert any("not probabilities" in line for line in result.assumed)

    inverted = onnx.load(path)
    inverted.graph.node.append(onnx.helper.make_node("Neg", ["probabilities"], ["inverted"]))
    inverted.graph.output[1].name = "inverted"
    onnx.save(inverted, path)
    with pytest.raises(EdgeuqError, match="need not be its own label"):
        exported(path, tmp_path)


def test_a_pipeline_over_a_data_frame_reads_columns_by_name(tmp_path):
    frame = pd.DataFrame(ROWS[:, :2] * [1e5, 1], columns=["load", "heat"], dtype="float32")
    frame["line"] = np.arange(len(frame)) % 3
    steps = make_column_transformer(
        (StandardScaler(), ["load", "heat"]), (OneHotEncoder(), ["line"])
    )
    estimator = make_pipeline(steps, LogisticRegression())
    model = exported(converted(estimator, tmp_path, NAMES, frame), tmp_path)[1]
    found = model.score(frame[["line", "heat", "load"]]).probabilities
    np.testing.assert_allclose(found, estimator.predict_proba(frame), atol=1e-5)


def test_labels_that_only_reorder_the_sources_own_are_warned_of(tmp_path):
    path = converted(LogisticRegression(), tmp_path, NAMES)
    with pytest.warns(EdgeuqWarning, match=r"another order.*broken, ok, worn"):
        export(path, tmp_path / "m.edgeuq", labels="ok,worn,broken")


@pytest.mark.parametrize(
    ("element", "shape", "keys", "expected"),
    [
        ("float", (16, 16, 3), {}, lambda p: p / 255),
        ("uint8", (16, 16, 3), {}, lambda p: p),
        ("uint8", (3, 16, 16), {}, lambda p: p.transpose(0, 3, 1, 2)),
        ("float", (16, 16, 1), {}, lambda p: p / 255),
        (
            "float",
            (16, 16, 3),
            {"scale": 1, "colours": "bgr", "mean": [104, 117, 124]},
            lambda p: p[..., ::-1] - np.array([104, 117, 124]),
        ),
    ],
    ids=["float", "uint8", "uint8, channels first", "grey", "as Keras' ResNet"],
)
def test_a_graph_with_channels_last_or_whole_pixels(element, shape, keys, expected, tmp_path):
    path = flat_classifier(tmp_path / "m.onnx", shape, element)
    model = exported(path, tmp_path, preprocess={"size": 16} | keys)[1]
    pixels = np.random.default_rng(0).integers(256, size=(3, 16, 16, min(shape)), dtype=np.uint8)
    files = [tmp_path / f"{number}.png" for number in range(3)]
    for file, each in zip(files, pixels, strict=True):
        Image.fromarray(each.squeeze()).save(file)
    fed = expected(pixels).astype(np.uint8 if element == "uint8" else np.float32)
    np.testing.assert_allclose(logits(model, files), run_graph(path, fed), 1e-4, 1e-3)


def test_whole_pixels_are_never_scaled_and_numbers_say_that_they_are_no_picture(tmp_path):
    path = flat_classifier(tmp_path / "m.onnx", (16, 16, 3), "uint8")
    with pytest.raises(EdgeuqError, match="takes them as uint8"):
        exported(path, tmp_path, preprocess={"size": 16, "mean": 0.5})
    assert any(
        'not a picture; change that with "size"' in a for a in exported(path, tmp_path)[0].assumed
    )


@pytest.mark.parametrize(
    ("declared", "shape"), [(1, [1, 24]), (1, [1, -1]), ("n", [1, 24]), (2, [2, 24])]
)
def test_a_batch_size_inside_a_reshape_is_freed(declared, shape, tmp_path):
    text = f"""g (float[{declared}, 4, 6] x) => (float[{declared}, 3] y) {{
        flat = Reshape(x, shape)  dropped = Dropout(flat)  y = MatMul(dropped, w) }}"""
    path = save_graph(tmp_path / "m.onnx", text, shape=shape, w=(24, 3))
    rows = np.random.default_rng(0).normal(size=(10, 4, 6)).astype(np.float32)
    expected = np.vstack([run_graph(path, part) for part in np.split(rows, 10 // shape[0])])
    model = exported(path, tmp_path)[1]
    np.testing.assert_allclose(logits(model, rows), expected, atol=1e-5)
    together, alone = (model.score(r, method="mc").probabilities[0] for r in (rows, rows[:1]))
    np.testing.assert_allclose(together, alone, atol=1e-5)


class Attending(nn.Module):
    """Its rows move to the second axis, are folded in with heads and steps, and meet constants."""

    def __init__(self):
        super().__init__()
        self.token, self.rnn = nn.Parameter(torch.randn(1, 1, 8)), nn.LSTM(8, 8, batch_first=True)
        self.attention, self.out = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        x = nn.functional.interpolate(x.transpose(1, 2), size=6).transpose(1, 2)
        x = self.rnn(torch.cat([self.token, x], 1), (torch.ones(1, 1, 8), torch.ones(1, 1, 8)))[0]
        return self.out(self.attention(x, x, x)[0][:, 0]).view(3)[None]


def test_a_batch_of_one_is_freed_wherever_its_rows_lie(tmp_path):
    torch.manual_seed(0)
    network, rows = Attending().eval(), torch.randn(5, 3, 8)
    torch.onnx.export(network, (rows[:1],), tmp_path / "m.onnx", dynamo=False, opset_version=18)
    expected = torch.cat([network(row[None]) for row in rows]).detach()
    found = logits(exported(tmp_path / "m.onnx", tmp_path)[1], rows.numpy())
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_batch_size_that_cannot_be_freed_is_refused(tmp_path):
    text = """g (float[1, 4] x) => (float[1, 3] y) {
        row = Squeeze(x, first)  scores = MatMul(row, w)  y = Unsqueeze(scores, first) }"""
    with pytest.raises(EdgeuqError, match="free batch size"):
        exported(save_graph(tmp_path / "m.onnx", text, first=[0], w=(4, 3)), tmp_path)


@pytest.mark.parametrize("ends", ["float", "float16"])
def test_an_fp16_graph_whose_nodes_are_out_of_order(ends, tmp_path):
    to = {"float": 1, "float16": 10}[ends]
    text = f"""g ({ends}[n, 4] x) => ({ends}[n, 3] y) {{
        a = MatMul(half, w)  b = Tanh(a)  c = MatMul(b, v)
        half = Cast<to = 10>(x)  y = Cast<to = {to}>(c) }}"""
    rng = np.random.default_rng(0)
    w, v = (rng.normal(size=shape).astype(np.float16) for shape in [(4, 8), (8, 3)])
    model = exported(save_graph(tmp_path / "m.onnx", text, w=w, v=v), tmp_path)[1]
    np.testing.assert_allclose(logits(model, ROWS), np.tanh(ROWS @ w) @ v, atol=1e-4)


@pytest.mark.parametrize(("name", "tool"), [("m.joblib", "skl2onnx"), ("m.h5", "tf2onnx")])
def test_a_file_of_another_library_says_how_to_convert_it(name, tool, tmp_path):
    (tmp_path / name).write_bytes(b"\x80\x04 something else")
    with pytest.raises(EdgeuqError, match=tool):
        exported(tmp_path / name, tmp_path)


def test_the_names_that_ultralytics_stores_are_the_labels(tmp_path):
    torch.onnx.export(
        torch.nn.Linear(4, 3).eval(), (torch.ones(2, 4),), path := tmp_path / "m.onnx"
    )
    graph = onnx.load(path)
    onnx.helper.set_model_props(graph, {"names": "{0: '1', 2: '2', 1: \"it's 10\"}"})
    onnx.save(graph, path)
    assert exported(path, tmp_path)[1].labels == ("1", "it's 10", "2")


def test_an_archive_with_other_arrays_serves_as_the_example(tmp_path):
    np.savez(tmp_path / "rows.npz", weights=CLASSES + 0.5, y=CLASSES, X=ROWS)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(ROWS.shape[1], 3))
    bundle = exported(model, tmp_path, example=tmp_path / "rows.npz")[1]
    expected = model(torch.tensor(ROWS, dtype=torch.float32)).detach()
    np.testing.assert_allclose(bundle.score(ROWS).samples[:, 0], expected, atol=1e-5)
