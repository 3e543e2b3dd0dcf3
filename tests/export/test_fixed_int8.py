"""`--precision int8` with enough real rows to fix its scales."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from PIL import Image
from scipy.special import softmax

import edgeuq
from edgeuq import EdgeuqWarning
from edgeuq.bundle import open_bundle
from edgeuq.export import export, static_int8
from edgeuq.export.modalities.text import TextPlan
from edgeuq.graph.int8.attention import plain_masks
from edgeuq.graph.shapes import Probe, probe_shapes
from edgeuq.pack import pack
from edgeuq.runtime.devices.onnx_runner import with_signed_levels
from tests.blobs import EXAMPLE_TEXTS, leaning_texts
from tests.export.by_hand import run_graph, save_graph
from tests.export.guarantees import check_rows_are_independent
from tests.models import quiet_export
from tests.skips import needs_openvino


def windows(count, seed=0):
    rng = np.random.default_rng(seed)
    waves = np.sin(rng.uniform(0.1, 2, (count, 3, 1)) * np.arange(40))
    return (waves + 0.2 * rng.normal(size=waves.shape)).astype(np.float32)


def sensor_model(path, between="b = Identity(a)", **changed):
    text = f"""g (float[n, 3, 40] x) => (float[n, 3] y) {{
        c1 = Conv(x, w1)  n1 = BatchNormalization(c1, gain, shift, shift, gain)  a = Relu(n1)
        {between}
        c2 = Conv(b, w2)  r2 = Relu(c2)  c3 = Conv(r2, w3)  r3 = Relu(c3)
        mean = ReduceMean<keepdims = 0>(r3, axes)  y = MatMul(mean, w4) }}"""
    gain = np.linspace(0.5, 2, 32, dtype=np.float32)
    weights = {"w1": (32, 3, 5), "w2": (32, 32, 3), "w3": (32, 32, 3), "w4": (32, 3)}
    return save_graph(path, text, gain=gain, shift=(32,), axes=[2], **weights | changed)


def int8(source, folder, example, **options):
    """The bundle, and the export's notes."""
    with pytest.warns(EdgeuqWarning) as notes:
        result = export(source, folder / "m.edgeuq", precision="int8", example=example, **options)
    return result.path, " ".join(str(note.message) for note in notes)


def saved(folder, rows):
    np.save(folder / "rows.npy", rows)
    return folder / "rows.npy"


def operators(bundle):
    return [node.op_type for node in onnx.load(bundle / "encoder.onnx").graph.node]


def checks(bundle):
    return open_bundle(bundle).manifest.checks


@pytest.fixture(scope="module")
def sensor(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sensor")
    source = sensor_model(folder / "m.onnx")
    return source, int8(source, folder, saved(folder, windows(90)))[0]


@pytest.fixture(scope="module")
def fixed_text(transformer_bundle, tmp_path_factory):
    rows = tmp_path_factory.mktemp("texts") / "rows.txt"
    rows.write_text("\n".join(leaning_texts(96, 0)[0]))
    return transformer_bundle("bert", "text-fixed", precision="int8", example=rows)


def test_sensor_windows_are_convolved_in_integers(sensor, run_cli):
    source, bundle = sensor
    assert operators(bundle).count("QLinearConv") == 3
    assert not {"Conv", "BatchNormalization"} & set(operators(bundle))
    for rows in (windows(40, seed=1), 1.7 * windows(40, seed=1)):  # louder than any example
        found = edgeuq.load(bundle).score(rows).probabilities
        np.testing.assert_allclose(found, softmax(run_graph(source, rows), 1), atol=0.03)
    check_rows_are_independent(bundle, windows(9), "softmax", 1e-6)
    printed = " ".join(run_cli("info", bundle).stdout.split())
    assert re.search(r"on 30 example rows: [\d.]+% same labels", printed)
    assert "in 3 layers, set on 60 other example rows" in printed


def test_a_transformer_stays_close_and_its_rows_independent(fixed_text, text_bundle):
    assert "QAttention" in operators(fixed_text) and checks(fixed_text)["fixed_layers"] > 6
    texts = [*leaning_texts(30, 1)[0], *EXAMPLE_TEXTS]
    full, found = (edgeuq.load(b).score(texts).probabilities for b in (text_bundle, fixed_text))
    assert 0 < np.abs(found - full).max(axis=1).mean() < 0.01
    check_rows_are_independent(fixed_text, texts, "mc", 1e-3)


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    """With a sum, a pool, padding, strides and groups."""
    folder = tmp_path_factory.mktemp("residual")
    between = """d = Conv<group = 32, pads = [1, 1]>(a, wd)  s = Add(d, a)  r = Relu(s)
        b = MaxPool<kernel_shape = [2], strides = [2]>(r)"""
    source = sensor_model(folder / "m.onnx", between, wd=(32, 1, 3))
    bundle = int8(source, folder, saved(folder, windows(90)))[0]
    assert "QLinearAdd" in operators(bundle)
    return bundle


def test_openvino_multiplies_the_same_integers(residual, fixed_text, reduced):
    needs_openvino()
    for bundle in (residual, fixed_text, reduced("int8")):
        rows = windows(30, 1) if bundle is residual else [*leaning_texts(30, 1)[0], *EXAMPLE_TEXTS]
        models = [edgeuq.load(bundle, device=name) for name in ("cpu", "openvino")]
        right, found = (each.score(rows).probabilities for each in models)
        assert np.median(np.abs(found - right)) < 1e-4 and np.abs(found - right).max() < 0.02
        runner = models[1]._engine.session.by_file["encoder.onnx"].runner
        nodes = [each.get_rt_info() for each in runner._compiled.get_runtime_model().get_ops()]
        heavy = [
            n for n in nodes if n["layerType"].astype(str) in ("Convolution", "FullyConnected")
        ]
        assert sum(n["runtimePrecision"].astype(str) in ("u8", "i8") for n in heavy) >= 3


def test_arm_gets_signed_levels_with_the_same_results(residual, fixed_text, monkeypatch):
    def zero_points(bundle):
        graph = onnx.load_from_string(
            with_signed_levels((bundle / "encoder.onnx").read_bytes())
        ).graph
        types = {each.name: each.data_type for each in graph.initializer}
        return {types[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"}

    assert zero_points(residual) == {onnx.TensorProto.INT8}
    assert zero_points(fixed_text) == {onnx.TensorProto.UINT8}  # which its attention needs
    right = edgeuq.load(residual).score(windows(30, 1)).probabilities
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    found = edgeuq.load(residual).score(windows(30, 1)).probabilities
    np.testing.assert_allclose(found, right, atol=2e-3)


def test_attention_reads_padding_from_the_mask_unless_its_window_slides(fixed_text, tmp_path):
    assert not {"Range", "GatherND", "Expand"} & set(operators(fixed_text))
    text = """g (int64[batch, tokens] mask) => (float[batch, tokens, 8] y) {
        n = Shape<start = 1>(mask)  length = Squeeze(n)  at = Range(zero, length, one)
        column = Unsqueeze(at, second)  apart = Sub(column, at)  near = Less(apart, window)
        wide = Unsqueeze(mask, middle)  real = Cast<to = 9>(wide)  seen = And(real, near)
        bias = Where(seen, open, shut)  x = Gather(words, mask)
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", bias) }"""
    for window, found in ((40, None), (400, "mask")):
        constants = {"zero": np.int64(0), "one": np.int64(1), "window": np.int64(window)}
        constants |= {
            "open": np.float32(0),
            "shut": np.float32(-1e9),
            "words": np.ones((2, 8), "f4"),
        }
        constants |= {"second": np.int64([1]), "middle": np.int64([1, 2])}
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>' + text
        )
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(v), n) for n, v in constants.items()
        )
        probes = [
            Probe(
                rows, tokens, {"mask": (np.arange(tokens) < tokens - np.arange(rows)[:, None]) * 1}
            )
            for rows, tokens in ((2, 9), (3, 9), (2, 12))
        ]
        shapes = probe_shapes(model := ir.from_proto(model), probes, tmp_path)
        assert plain_masks(model, shapes, 128, tmp_path) == {"bias": found}


@pytest.mark.parametrize(("paired", "pads"), [(False, True), (True, True), (False, False)])
def test_short_texts_are_also_joined_into_long_ones(paired, pads, text_bundle):
    opened, texts = open_bundle(text_bundle), ["a fine film", "bad film"] * 32
    modality, rows = opened.manifest.modality, [(t, t) for t in texts] if paired else texts
    prepare = modality.preprocessor(opened.checked)
    settings = replace(opened.manifest.preprocess, ignores_padding=pads)
    plan = TextPlan(opened.manifest.inputs, settings, tokenizer=prepare.tokenizer)
    found = plan.with_extremes(rows, prepare)
    assert found[:64] == rows and {type(each) for each in found} == {type(rows[0])}
    sizes = prepare(found).lengths
    assert sizes[64:].min() > sizes[:64].min() and sizes.max() > modality.lengths.most / 2


def test_a_folder_of_pictures_sets_the_scales(tmp_path):
    text = """g (float[n, 3, 12, 12] x) => (float[n, 3] y) {
        c1 = Conv(x, w1)  r1 = Relu(c1)  c2 = Conv(r1, w2)  r2 = Relu(c2)
        mean = ReduceMean<keepdims = 0>(r2, axes)  y = MatMul(mean, w3) }"""
    weights = {"w1": (16, 3, 3, 3), "w2": (64, 16, 3, 3), "w3": (64, 3)}
    source = save_graph(tmp_path / "m.onnx", text, axes=[2, 3], **weights)
    (tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (70, 12, 12, 3), np.uint8)
    for number, each in enumerate(pixels[:64]):
        Image.fromarray(each).save(tmp_path / f"photos/{number}.png")
    bundle, _ = int8(source, tmp_path, tmp_path / "photos", preprocess={"size": 12})
    assert operators(bundle).count("QLinearConv") == 2
    expected = softmax(run_graph(source, pixels[64:].transpose(0, 3, 1, 2) / np.float32(255)), 1)
    np.testing.assert_allclose(edgeuq.load(bundle).score(pixels[64:]).probabilities, expected, 0.03)


EXAMPLES = {
    "none": (lambda folder: None, 0),
    "63 rows": (lambda folder: saved(folder, windows(63)), 63),
    "copies of few rows": (lambda folder: saved(folder, np.tile(windows(10), (9, 1, 1))), 10),
    "an array in memory": (lambda folder: windows(90), 0),
}


@pytest.mark.parametrize(("example", "count"), EXAMPLES.values(), ids=EXAMPLES)
def test_without_real_rows_it_says_what_stays_slow_and_why(example, count, sensor, tmp_path):
    bundle, notes = int8(sensor[0], tmp_path, example(tmp_path))
    assert "3 convolutions in floating point" in notes
    assert f"need 64 different real rows, and there are {count}. Give --example a data" in notes
    assert "QLinearConv" not in operators(bundle) and "fixed_layers" not in checks(bundle)


@pytest.mark.parametrize("suffix", [".npy", ".csv"])
def test_the_end_of_a_sorted_file_counts_too(suffix, sensor, tmp_path):
    rows = windows(1600) * np.repeat(np.float32([0.05, 1]), [1100, 500])[:, None, None]
    np.savetxt(tmp_path / "rows.csv", rows.reshape(1600, -1), "%.3f", ",")
    bundle, _ = int8(sensor[0], tmp_path, saved(tmp_path, rows).with_suffix(suffix))
    assert checks(bundle)["fixed_layers"] == 3
    found = edgeuq.load(bundle).score(rows[-30:]).probabilities
    np.testing.assert_allclose(found, softmax(run_graph(sensor[0], rows[-30:]), 1), atol=0.03)


def test_the_layer_that_costs_the_most_agreement_stays_in_floats(tmp_path):
    # An offset that the second convolution's bias takes off again leaves its input few levels.
    weight = np.random.default_rng(1).integers(-127, 128, (32, 32, 3)).astype(np.float32) / 512
    weight[:, 0, 0] = 127 / 512  # so that storing it as int8 loses nothing
    source = sensor_model(tmp_path / "m.onnx", "b = Add(a, far)", w2=weight, far=np.float32(900))
    model = onnx.load(source)
    bias = onnx.numpy_helper.from_array(-900 * weight.sum(axis=(1, 2)), "b2")
    model.graph.initializer.append(bias)
    next(node for node in model.graph.node if node.output[0] == "c2").input.append("b2")
    onnx.save(model, source)
    bundle, _ = int8(source, tmp_path, saved(tmp_path, windows(64)))
    convolutions = [each for each in operators(bundle) if each.endswith("Conv")]
    assert convolutions == ["QLinearConv", "Conv", "QLinearConv"]
    assert (checks(bundle)["fixed_layers"], checks(bundle)["fallen_back_layers"]) == (2, 1)


def test_where_no_layer_holds_the_bundle_is_as_without_fixed_scales(sensor, tmp_path, monkeypatch):
    rows = windows(64)
    plain = quiet_export(sensor[0], tmp_path / "p.edgeuq", precision="int8", example=rows).path
    monkeypatch.setattr(static_int8, "_SHARE_OF_LIMITS", 0)
    bundle, notes = int8(sensor[0], tmp_path, saved(tmp_path, rows))
    assert "changed its outputs too much" in notes
    assert (bundle / "encoder.onnx").read_bytes() == (plain / "encoder.onnx").read_bytes()
    assert checks(bundle) == checks(plain)


ON_ANOTHER_PROCESSOR = """
import json, sys, numpy, onnxruntime
for path in sys.argv[1:]:
    session = onnxruntime.InferenceSession(path + ".onnx")
    names = [each.name for each in session.get_outputs()]
    wanted = ["probabilities"] if "probabilities" in names else names
    print(json.dumps(session.run(wanted, dict(numpy.load(path + ".npz")))[0].tolist()))
"""


def test_packs_are_right_on_a_processor_without_vnni(sensor, fixed_text, tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs x86-64 and qemu-user")
    expected = {}
    for name, bundle, rows in (("a", sensor[1], 9 * windows(4)), ("b", fixed_text, EXAMPLE_TEXTS)):
        pack(tmp_path / f"{name}.onnx", bundle)
        opened = open_bundle(bundle)
        prepared = opened.manifest.modality.preprocessor(opened.checked)(rows)
        np.savez(tmp_path / name, **prepared.feed(slice(None)))
        expected[tmp_path / name] = edgeuq.load(bundle).score(rows).probabilities
    # The emulator has to saturate as the processor does, or the rest would prove nothing.
    sums = "g (uint8[1, 4] x) => (int32[1, 2] y) { y = MatMulInteger(x, w) }"
    save_graph(tmp_path / "sums.onnx", sums, w=np.int8([[64, 127]] * 4))
    np.savez(tmp_path / "sums", x=np.full((1, 4), 255, np.uint8))
    python = [os.path.realpath(sys.executable), "-c", ON_ANOTHER_PROCESSOR]
    done = subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", *python, tmp_path / "sums", *expected],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        check=True,
    )
    ((within, past),), *found = map(json.loads, done.stdout.splitlines())
    assert within == 4 * 255 * 64 and past < 4 * 255 * 127
    for emulated, here, tolerance in zip(found, expected.values(), (1e-5, 0.01), strict=True):
        np.testing.assert_allclose(emulated, here, atol=tolerance)


def test_no_integer_weight_can_saturate(sensor, fixed_text):
    position = {"QLinearConv": 3, "QAttention": 1, "MatMulIntegerToFloat": 1}
    for bundle in (sensor[1], fixed_text):
        graph = onnx.load(bundle / "encoder.onnx").graph
        stored = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
        weights = [
            stored[n.input[position[n.op_type]]] for n in graph.node if n.op_type in position
        ]
        assert max(np.abs(each).max() for each in weights) == 64
