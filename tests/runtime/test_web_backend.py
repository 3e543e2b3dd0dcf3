"""The web's WebGPU backend refuses a packed attention bias, so the manual must say WebAssembly."""

import re

import onnx
import onnxruntime

from edgeuq.pack import pack
from tests.manual import ROOT
from tests.pack.reader import read_settings, text_feed
from tests.stored_bundles import TEXT


def test_a_packed_bias_is_shared_by_the_heads_and_the_example_runs_on_webassembly(tmp_path):
    model = onnx.load(path := pack(tmp_path / "m.onnx", TEXT).path)
    biases = {node.input[5] for node in model.graph.node if node.op_type == "MultiHeadAttention"}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in biases)
    feed = text_feed(tmp_path, read_settings(path), ["a fine film", "dull"])
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(list(biases), feed)
    assert {bias.shape[1] for bias in found} == {1}

    assert "Use WebAssembly" in (ROOT / "docs/pack.md").read_text()
    scripts = "".join(each.read_text() for each in (ROOT / "export/web").glob("*.js"))
    assert set(re.findall(r'"(onnxruntime-web[^"]*)"', scripts)) == {"onnxruntime-web/wasm"}
