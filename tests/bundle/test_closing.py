"""Windows refuses to move or remove a file that is open or mapped. Linux can show any that is."""

import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, save

from edgeuq.graph import storage
from tests.models import quiet_export

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SIZES = (("x", 4), ("y", 3))


def two_layers(path, seed):
    rng = np.random.default_rng(seed)
    weights = {"first": (4, 128), "bias": (3, 1, 128), "last": (128, 3)}
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["wide"]),
        helper.make_node("Add", ["wide", "bias"], ["shifted"]),  # a bias stays mapped
        helper.make_node("Relu", ["shifted"], ["active"]),
        helper.make_node("ReduceMean", ["active"], ["hidden"], axes=[0], keepdims=0),
        helper.make_node("MatMul", ["hidden", "last"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["n", w]) for n, w in SIZES)
    stored = [
        numpy_helper.from_array(rng.normal(0, 0.3, shape).astype(np.float32), name)
        for name, shape in weights.items()
    ]
    graph = helper.make_graph(nodes, "g", [x], [y], stored)
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path)
    return path


def held_under(folder):
    held = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
    held += [
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    return sorted({path for path in held if path.startswith(str(folder))})


@pytest.mark.parametrize(("members", "precision"), [(1, "fp32"), (1, "fp16"), (2, "fp32")])
def test_an_export_has_closed_every_file_that_it_moves(members, precision, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_EXTERNAL_FROM_BYTES", 0)
    sources = [two_layers(tmp_path / f"{seed}.onnx", seed) for seed in range(members)]
    (work := tmp_path / "work").mkdir()
    moves, rename = [], Path.rename

    def watched(path, target):
        moves.append(held_under(path))
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", watched)
    gc.disable()  # or a collection would close them by luck
    try:
        quiet_export(sources, work / "m.edgeuq", precision=precision, output_kind="logits")
    finally:
        gc.enable()
    assert moves and not any(moves) and (work / "m.edgeuq/encoder.onnx.data").exists()
