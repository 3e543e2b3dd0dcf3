"""What attention is masked with, read from the graph."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from edgeuq.graph.passes.attention import limit_mask_fills
from edgeuq.graph.passes.fp16 import to_half
from tests.graph.tiny import Tiny, assert_close

LOWEST = float(np.finfo(np.float32).min)


def lowest_constant(proto):
    tensors = [*proto.graph.initializer]
    tensors += [a.t for node in proto.graph.node for a in node.attribute if a.HasField("t")]
    arrays = [onnx.numpy_helper.to_array(each) for each in tensors]
    return min(float(each.min()) for each in arrays if each.dtype.kind == "f")


def masked(form, fill):
    tiny = Tiny()
    mask = tiny("Unsqueeze", tiny.integers("mask"), [1])
    states = tiny.dense(tiny.x)
    scores = tiny("MatMul", states, tiny("Transpose", states, perm=[0, 2, 1]))
    keeps = tiny("Cast", mask, to=int(ir.DataType.BOOL))
    if form == "filled":
        scores = tiny("Where", keeps, scores, fill)
    elif form == "multiplied":
        hidden = tiny("Sub", 1.0, tiny("Cast", mask, to=int(ir.DataType.FLOAT)))
        scores = tiny("Add", scores, tiny("Mul", hidden, fill))
    else:
        full = tiny("ConstantOfShape", tiny("Shape", mask), value=ir.tensor(np.float32([fill])))
        scores = tiny("Add", scores, tiny("Where", keeps, 0.0, full))
    tiny.finish(tiny.dense(tiny("MatMul", tiny("Softmax", scores), states)))
    return tiny


@pytest.mark.parametrize(
    ("form", "fill"),
    [("filled", -np.inf), ("filled", -1e9), ("multiplied", LOWEST), ("of a shape", LOWEST)],
)
def test_a_fill_is_large_and_finite_in_both_precisions(form, fill):
    tiny = masked(form, fill)
    expected = tiny.run()
    limit_mask_fills(tiny.model)
    assert lowest_constant(ir.to_proto(tiny.model)) == -1e9
    np.testing.assert_array_equal(tiny.run(), expected)
    to_half(tiny.model, tiny.probe())
    assert lowest_constant(ir.to_proto(tiny.model)) == -3e4
    assert_close(tiny.run(), expected, 0.02)


def test_a_constant_before_a_layer_is_no_fill():
    tiny = Tiny()
    tiny.finish(tiny("Softmax", tiny.dense(tiny("Add", tiny.x, -1e12))))
    limit_mask_fills(tiny.model)
    assert lowest_constant(ir.to_proto(tiny.model)) == np.float32(-1e12)


def test_exported_attention_is_masked_with_such_a_fill(text_bundle, reduced):
    for bundle, fill in [(text_bundle, -1e9), (reduced("fp16"), -3e4)]:
        assert lowest_constant(onnx.load(bundle / "encoder.onnx")) == fill
