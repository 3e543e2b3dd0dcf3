import numpy as np
import onnx_ir as ir
import pytest

from edgeuq.graph.int8.layers import PRODUCT_LEVELS
from edgeuq.graph.int8.per_token import quantise
from edgeuq.graph.passes.fp16 import to_half
from edgeuq.graph.passes.peepholes import reorder_gelu
from edgeuq.graph.structure import weighted_layers
from tests.graph.tiny import WIDTH, Tiny, assert_close

WIDE = 32  # the narrowest square layer that is quantised
FLOAT, HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def reduce(rewrite, g, output, tolerance):
    """How many layers changed, in a model that still gives its result as float32."""
    shapes, before = g.finish(output), g.run()
    count = rewrite(g.model, shapes)
    after = g.run()
    assert after.dtype == np.float32
    assert_close(after / np.abs(before).max(), before / np.abs(before).max(), tolerance)
    return count


def test_fp16_leaves_the_input_and_the_last_layer_in_fp32():
    g = Tiny()
    assert reduce(to_half, g, g.dense(g("Relu", g.dense(g.dense(g.x)))), 2e-3) == 2
    assert [layer.inputs[1].dtype for layer in weighted_layers(g.graph)] == [HALF, HALF, FLOAT]
    assert g.x.dtype == FLOAT and g.operators["Cast"] == 2


def test_fp16_leaves_a_single_layer_alone():
    g = Tiny()
    assert reduce(to_half, g, g("Tanh", g.dense(g.x)), 0) == 0 and not g.operators["Cast"]


def test_fp16_sums_squares_in_fp32():
    g = Tiny()
    large = g("Mul", g.dense(g.x), 1000.0)  # whose square is beyond fp16
    variance = g("Add", g("ReduceMean", squares := g("Mul", large, large), [-1]), 1e-6)
    reduce(to_half, g, g.dense(g("Div", large, g("Sqrt", variance))), 5e-3)
    assert (large.dtype, squares.dtype, variance.dtype) == (HALF, FLOAT, FLOAT)


def test_fp16_keeps_a_row_of_padding_finite():
    g = Tiny()
    is_token = g("Unsqueeze", g("Cast", g.integers("mask"), to=int(ir.DataType.BOOL)), [2])
    fill = g("Where", is_token, 0.0, np.finfo(np.float32).min)
    reduce(to_half, g, g.dense(g("Softmax", g("Add", g.dense(g.x), fill), axis=1)), 5e-3)
    feed = g.feed()
    assert np.isfinite(g.run(feed | {"mask": 0 * feed["mask"]})).all()


def after_gelu(g):
    activated = g.gelu(g.x)
    reorder_gelu(g.graph)
    return g.dense(activated, WIDE, WIDE)


def with_an_outlier(g):
    """One unit is far larger than the rest, and would take all the levels."""
    sizes = np.float32([100, *[1] * (WIDE - 1)])
    return g("MatMul", g("Mul", g.x, sizes), g.weights(WIDE, WIDE) / sizes[:, None])


PRODUCTS = {
    "signed": lambda g: g.dense(g.x, WIDE, WIDE),
    "after relu": lambda g: g.dense(g("Relu", g.x), WIDE, WIDE),
    "after gelu": after_gelu,
    "an outlier": with_an_outlier,
    "gemm": lambda g: g("Gemm", flat(g), g.weights(WIDE, WIDE), g.weights(WIDE), transB=1),
}


def flat(g):
    return g("Reshape", g.x, [-1, WIDE])


def stored_levels(g):
    tensors = (value.const_value.numpy() for value in g.graph.initializers.values())
    return [int(np.abs(each).max()) for each in tensors if each.dtype == np.int8]


@pytest.mark.parametrize("layer", PRODUCTS.values(), ids=PRODUCTS)
def test_int8_multiplies_integers_in_all_but_the_last_layer(layer):
    g = Tiny("batch", "tokens", WIDE)
    assert reduce(quantise, g, g.dense(layer(g), WIDE, WIDE), 0.04) == 1
    assert [node.op_type for node in weighted_layers(g.graph)] == ["MatMulIntegerToFloat", "MatMul"]
    assert stored_levels(g) == [PRODUCT_LEVELS]


def test_int8_gives_a_token_the_same_result_whatever_is_beside_it():
    g = Tiny("batch", "tokens", WIDE)
    reduce(quantise, g, g.dense(g.dense(g.x, WIDE, WIDE), WIDE, 2), 0.04)
    rows = g.feed()["x"]
    rows[1], rows[2], rows[0, 1:] = 1000 * rows[1], 0, 50 * rows[0, 1:]
    together = g.run({"x": rows})
    assert_close(together[:1, :1], g.run({"x": rows[:1, :1]}), 1e-6)
    assert not together[2].any()


def test_int8_quantises_a_shared_input_once():
    g = Tiny("batch", "tokens", WIDE)
    both = g("Add", g.dense(g.x, WIDE, WIDE), g.dense(g.x, WIDE, WIDE))
    assert reduce(quantise, g, g.dense(both, WIDE, 2), 0.04) == 2
    assert g.operators["QuantizeLinear"] == 1


def test_int8_only_stores_tables_and_filters_as_integers():
    g = Tiny("batch", "tokens", WIDE)
    embedded = g("Add", g.x, g("Gather", WIDE**0.5 * g.weights(WIDE, WIDE), g.integers("ids")))
    filtered = g("Conv", g("Transpose", embedded, perm=[0, 2, 1]), g.weights(16, WIDE, 2))
    pooled = g("ReduceMax", filtered, [2], keepdims=0)
    assert reduce(quantise, g, g.dense(pooled, 16, 2), 0.02) == 2
    assert stored_levels(g) == [127, 127] and not g.operators["QuantizeLinear"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda g: g.dense(g.dense(g.x, WIDE, WIDTH), WIDTH, WIDE),
        lambda g: g("Gemm", flat(g), g.weights(WIDE, WIDE), alpha=2.0),
        lambda g: g("MatMul", g.x, g.weights(1, WIDE, WIDE)),
        lambda g: g("MatMul", g("MatMul", g.x, g("Transpose", g.x, perm=[0, 2, 1])), g.x),
    ],
    ids=["small", "scaled", "stacked weights", "no weights"],
)
def test_int8_leaves_other_products_alone(layer):
    g = Tiny("batch", "tokens", WIDE)
    assert reduce(quantise, g, g.dense(layer(g), WIDE, WIDE), 0) == 0
