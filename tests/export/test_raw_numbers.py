"""Numbers as they come: in windows of several channels, or too large for fp16."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from edgeuq import EdgeuqError, EdgeuqWarning
from edgeuq.bundle import open_bundle
from edgeuq.export import export
from edgeuq.spelling import spelling_flags
from tests.export.by_hand import exported, flat_classifier, logits, run_graph, save_graph

MEAN, STD = np.array([0.1, -9.8, 40]), np.array([0.5, 2, 15])


@pytest.mark.parametrize("shape", [(32, 3), (3, 32)])
def test_each_channel_of_a_window_is_scaled(shape, tmp_path):
    path = flat_classifier(tmp_path / "m.onnx", shape)
    model = exported(path, tmp_path, preprocess={"mean": MEAN, "std": STD})[1]
    scaled = np.random.default_rng(0).normal(size=(5, 32, 3))
    raw, order = scaled * STD + MEAN, (0, 1, 2) if shape[1] == 3 else (0, 2, 1)
    expected = run_graph(path, scaled.transpose(order).astype(np.float32))
    np.testing.assert_allclose(logits(model, raw.transpose(order)), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3), (32, 4)])
def test_channels_that_no_single_axis_holds_are_refused(shape, tmp_path):
    with pytest.raises(EdgeuqError, match="exactly one axis"):
        exported(flat_classifier(tmp_path / "m.onnx", shape), tmp_path, preprocess={"mean": MEAN})


def network(path, start, **weights):
    text = f"""g (float[n, 4] x) => (float[n, 3] y) {{ {start}
        b = Relu(a)  c = MatMul(b, w2)  d = Tanh(c)
        dropped = Dropout(d)  y = MatMul(dropped, w3) }}"""
    return save_graph(path, text, w2=(8, 8), w3=(8, 3), **weights)


@pytest.mark.parametrize("scaling", ["written out", "folded into the first layer"])
def test_fp16_takes_columns_near_500_000(scaling, tmp_path):
    rng = np.random.default_rng(0)
    mean, std = np.float32([5e5, 2019, 0, 1]), np.float32([1e4, 3, 1, 1])
    w = rng.normal(size=(4, 8)).astype(np.float32) / 2
    if scaling == "written out":
        start = "c0 = Sub(x, mean)  z = Div(c0, std)  a = MatMul(z, w)"
        path = network(tmp_path / "m.onnx", start, mean=mean, std=std, w=w)
    else:
        start = "a = Gemm(x, w, bias)"
        path = network(tmp_path / "m.onnx", start, w=w / std[:, None], bias=-(mean / std) @ w)
    rows = (mean + std * rng.normal(size=(50, 4))).astype(np.float32)
    result, model = exported(path, tmp_path, precision="fp16", example=rows)
    np.testing.assert_allclose(logits(model, rows), run_graph(path, rows), atol=5e-3)

    # A CPU computes much of an fp16 graph in fp32. ONNX's own evaluator rounds as a GPU would.
    values = ReferenceEvaluator(onnx.load(result.path / "encoder.onnx")).run(
        None, {"x": rows}, intermediate=True
    )
    halves = [each for each in values.values() if getattr(each, "dtype", None) == np.float16]
    assert halves and all(np.abs(each).max() < 100 for each in halves)


def test_a_row_that_would_overflow_fp16_is_refused(tmp_path):
    path = network(tmp_path / "m.onnx", "a = MatMul(x, w)", w=(4, 8))
    model = exported(path, tmp_path, precision="fp16")[1]
    rows = np.float32([[1, 2, 3, 4], [5e5, 2, 3, 4]])
    np.testing.assert_allclose(logits(model, rows[:1]), run_graph(path, rows[:1]), atol=5e-3)
    for method in ("softmax", "mc"):
        with pytest.raises(EdgeuqError, match=r"Row 2: .*in range"):
            model.score(rows, method=method)


def test_layers_that_the_example_reaches_with_large_values_stay_fp32(tmp_path):
    path = network(tmp_path / "m.onnx", "a = MatMul(x, w)", w=(4, 8))
    rows = np.float32([[5e5, 2, 3, 4], [4e5, -1e5, 0, 1]])
    with pytest.warns(EdgeuqWarning) as notes:
        export(path, tmp_path / "all.edgeuq", precision="fp16", example=rows)
    assert any("Every layer stays fp32" in str(note.message) for note in notes)
    model = exported(path, tmp_path, precision="fp16", example=rows)[1]
    np.testing.assert_allclose(logits(model, rows), run_graph(path, rows), atol=1e-4)


def test_what_is_assumed_is_spelt_for_python_in_the_result_and_as_flags_in_the_bundle(tmp_path):
    with spelling_flags(False):
        result = exported(flat_classifier(tmp_path / "m.onnx", (4,)), tmp_path)[0]
    line = 'rows go in as they are, unscaled; change that with "mean" and "std" in '
    assert result.assumed[0] == line + "`preprocess`"
    assert line + "--preprocess" in open_bundle(result.path).manifest.source["assumed"]
