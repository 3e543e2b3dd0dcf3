"""GELU's order, and reshapes that do nothing."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from edgeuq.graph.passes.peepholes import drop_idle_reshapes, is_gelu, reorder_gelu
from tests.graph.tiny import WIDTH, Tiny


def wiring(g):
    return [[value.name for value in node.inputs] for node in g.graph]


def test_reordered_gelu_is_exactly_equal_and_the_runtime_fuses_it(tmp_path):
    g = Tiny()
    g.finish(g.dense(activated := g.gelu(g.dense(g.x))))
    before = g.run()
    assert not is_gelu(activated)
    reorder_gelu(g.graph)
    assert is_gelu(activated)
    np.testing.assert_array_equal(g.run(), before)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(ir.to_proto(g.model).SerializeToString(), options)
    optimised = onnx.load(tmp_path / "optimised.onnx").graph
    assert [node.op_type for node in optimised.node] == ["MatMul", "Gelu", "MatMul"]


def test_a_gate_on_another_value_is_not_gelu():
    g = Tiny()
    gate = g("Mul", 0.5, g("Add", g("Erf", g("Div", g.x, 2**0.5)), 1.0))
    g.finish(gated := g("Mul", g.dense(g.x), gate))
    before = wiring(g)
    reorder_gelu(g.graph)
    assert wiring(g) == before and not is_gelu(gated) and not is_gelu(g.x)


def test_a_gate_that_something_else_reads_keeps_its_order():
    g = Tiny()
    activated = g.gelu(g.x)
    g.finish(g("Add", activated, activated.producer().inputs[1]))
    before = wiring(g)
    reorder_gelu(g.graph)
    assert wiring(g) == before


def reshapes_left(g, output):
    shapes, before = g.finish(output), g.run()
    drop_idle_reshapes(g.model, shapes)
    np.testing.assert_array_equal(g.run(), before, strict=True)
    return g.operators["Reshape"]


def there_and_back(g, between="Identity"):
    split = g("Reshape", g.dense(g.x), [0, 0, 2, 4])
    return g("Reshape", split if between == "Identity" else g(between, split), [0, 0, WIDTH])


def test_reshapes_that_end_where_they_began_go():
    g = Tiny()
    assert reshapes_left(g, g("Relu", there_and_back(g))) == 0


def test_reshapes_around_other_work_stay():
    g = Tiny()
    assert reshapes_left(g, g("Relu", there_and_back(g, "Softmax"))) == 2


def test_a_reshape_that_is_an_output_stays():
    g = Tiny()
    assert reshapes_left(g, there_and_back(g)) == 2


def test_a_reshape_that_is_idle_at_one_size_only_stays():
    g = Tiny("batch", 6)  # the first probe has two rows
    assert reshapes_left(g, g("Relu", g("Reshape", g.x, [2, -1]))) == 1
