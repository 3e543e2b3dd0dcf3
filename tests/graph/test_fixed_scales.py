"""int8 with fixed scales, on tiny graphs. The reference is the same graph in fp32."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeuq.graph.edit import CONTRIB, producer
from edgeuq.graph.exits import cut_stages, find_cuts
from edgeuq.graph.int8.layers import PRODUCT_LEVELS, as_layer, compensated
from edgeuq.graph.int8.ranges import Observed, choose_grid
from edgeuq.graph.int8.rewrite import apply_scales, expose_levels
from edgeuq.graph.int8.static import fix_scales, fixable_layers
from edgeuq.graph.structure import work
from tests.graph.tiny import Tiny, assert_close, run

WIDE = 32


def fix(g, output, tolerance=0.04, *, leave_out=(), kept=(), unbounded=False):
    """Returns the error on unseen rows, as a share of the outputs' spread."""
    shapes, unseen = g.finish(output), g.feed(50, 9)
    before, rows = g.run(unseen), g.feed(100, 7)
    feeds = ({name: each[row : row + 1] for name, each in rows.items()} for row in range(100))
    if "mask" in rows:
        rows["mask"][:] = 1
    layers = fixable_layers(g.graph, (), unbounded)
    scratch = Path(tempfile.gettempdir())
    scales = fix_scales(
        g.model, shapes, layers, feeds, 100, scratch, kept=kept, unbounded=unbounded, longest=16
    )
    chosen = [name for at, unit in enumerate(scales.units) if at not in leave_out for name in unit]
    apply_scales(g.model, scales, chosen)
    error = g.run(unseen) - before
    assert 0 < np.sqrt(np.mean(error**2)) < tolerance * before.std()
    return error / before.std()


def conv(g, value, inputs=8, outputs=8, window=(3, 3), **attributes):
    pads = {} if "auto_pad" in attributes else {"pads": [n // 2 for n in window] * 2}
    weight = g.weights(inputs // attributes.get("group", 1), outputs, *window).swapaxes(0, 1)
    return g("Conv", value, weight.copy() / 2, g.weights(outputs), **pads | attributes)


def ends(g, maps, channels=8):
    return g.dense(g("ReduceMax", g("Reshape", maps, [0, 0, -1]), [2], keepdims=0), channels, 8)


def residual(g, maps):
    return g("Relu", g("Add", conv(g, g("Relu", conv(g, maps))), maps))


def test_a_product_takes_in_its_bias_and_needs_no_scale_a_token():
    g = Tiny("batch", "tokens", WIDE)
    fix(g, g.dense(g("Add", g.weights(WIDE), g.dense(g.x, WIDE, WIDE)), WIDE, 8))
    assert g.operators.keys() - {"Mul"} == {"QuantizeLinear", "MatMulIntegerToFloat", "MatMul"}


def test_an_outlier_moves_into_the_weights():
    g = Tiny("batch", "tokens", WIDE)
    sizes = np.float32([100, *[1] * (WIDE - 1)])
    product = g("MatMul", g("Mul", g.x, sizes), g.weights(WIDE, WIDE) / sizes[:, None])
    fix(g, g.dense(product, WIDE, 8), 0.05)  # without smoothing, 0.3


@pytest.mark.parametrize("convolves", [False, True])
def test_the_bias_takes_up_the_mean_error(convolves):
    g = Tiny("batch", WIDE, WIDE)
    far = g("Add", g.x, 30.0)  # which makes the rounding of a weight the same error in every row
    if convolves:
        result = g("Transpose", conv(g, far, WIDE, WIDE, (1,)), perm=[0, 2, 1])
    else:
        result = g.dense(far, WIDE, WIDE)
    error = fix(g, g("MatMul", result, np.eye(WIDE, dtype=np.float32)))
    assert np.abs(error.mean(axis=(0, 1))).max() < 0.25 * error.std()


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(2, 150), st.integers(0, 99))
def test_compensated_rounding_beats_the_nearest_level_on_new_rows(units, seed):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(1200, 1 + units // 8)) @ rng.normal(size=(1 + units // 8, units))
    inputs = (20 * shared + rng.normal(size=shared.shape)).astype(np.float32)
    matrix = rng.uniform(-PRODUCT_LEVELS, PRODUCT_LEVELS, (units, 200)).astype(np.float32)
    levels = compensated(matrix, inputs[:1000])
    assert levels.dtype == np.int8 and np.abs(levels).max() <= PRODUCT_LEVELS
    ours, nearest = ((inputs[1000:] @ (each - matrix)).std() for each in (levels, np.rint(matrix)))
    assert ours < (0.7 if units > 8 else 1.01) * nearest


def test_a_grid_holds_zero_and_reaches_as_far_as_it_is_told():
    sample = np.random.default_rng(0).uniform(2, 3, (500, 4)).astype(np.float32)
    seen = Observed(sample.min(axis=0), sample.max(axis=0), sample)
    for options, top in (({}, 3), ({"headroom": 2}, 6), ({"headroom": 2, "ceiling": 4}, 4)):
        grid = choose_grid(seen, (), smooth=False, **options)
        assert grid.zero == 0 and 255 * grid.step == pytest.approx(top, rel=0.01)
    assert choose_grid(Observed(*np.zeros((2, 4)), 0 * sample), (), smooth=False).step == 1


def test_a_residual_network_stays_in_integers_from_end_to_end():
    g = Tiny("batch", 3, 12, 12)
    stem = g("MaxPool", g("Relu", conv(g, g.x, 3)), kernel_shape=[2, 2], strides=[2, 2])
    output = ends(g, residual(g, residual(g, stem)))
    work_before = work(g.graph, g.probe())
    fix(g, output)
    counted = [g.operators[op] for op in ("QuantizeLinear", "QLinearConv", "QLinearAdd")]
    assert counted == [1, 5, 2] and g.operators["DequantizeLinear"] == 1
    assert not g.operators.keys() & {"Conv", "Relu", "Add"}
    first = next(node for node in g.graph if node.op_type == "QLinearConv").inputs[3].const_value
    assert first.shape[1] == 4 and not first.numpy()[:, 3].any()
    assert work_before < work(g.graph, g.probe()) < 1.15 * work_before  # by that fourth channel


@pytest.mark.parametrize("layer", range(5))
def test_any_one_convolution_may_stay_in_floats(layer):
    g = Tiny("batch", 3, 8, 8)
    uneven = np.float32([30, *[1] * 7])[:, None, None, None]  # which gives its maps factors
    first = g("Relu", g("Conv", g.x, g.weights(8, 3, 1, 1) * uneven))
    second = g("Relu", g("Conv", first, g.weights(8, 8, 1, 1) / uneven[None, ..., 0]))
    fix(g, ends(g, conv(g, residual(g, second))), 0.07, leave_out=[layer])
    assert (g.operators["Conv"], g.operators["QLinearConv"]) == (1, 4)


CONVOLUTIONS = {
    "strided": {"strides": [2, 2]},
    "dilated": {"dilations": [2, 1]},
    "padded on one side": {"pads": [0, 0, 2, 1]},
    "padded by name": {"auto_pad": "SAME_UPPER"},
    "wider than its input": {"auto_pad": "SAME_UPPER", "window": (7, 7)},
    "in groups": {"group": 2},
    "depthwise": {"group": 8, "outputs": 16},
    "one-dimensional": {"window": (5,)},
    "three-dimensional": {"window": (3, 3, 3)},
}


@pytest.mark.parametrize("form", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_every_form_of_convolution(form):
    rank = len(form.get("window", "hw"))
    g = Tiny("batch", 8, *[6] * rank)
    maps = conv(g, g("Relu", conv(g, g.x, window=[1] * rank)), **form)
    fix(g, ends(g, maps, form.get("outputs", 8)))
    assert g.operators["QLinearConv"] == 2


def test_the_windows_are_what_the_convolution_multiplies():
    g = Tiny("batch", 8, 5, 6)
    layer = as_layer(producer(conv(g, g.x, dilations=[2, 1])))
    values = g.feed()["x"]
    windows = layer.windows(values, 10**6, np.random.default_rng(0))
    found = np.einsum("nchw,ochw->no", windows, layer.weight)
    tensors = torch.tensor(values), torch.tensor(layer.weight)
    expected = torch.conv2d(*tensors, padding=1, dilation=(2, 1)).movedim(1, 3).reshape(-1, 8)
    assert_close(np.sort(found, axis=0), np.sort(expected.numpy(), axis=0), 1e-4)


ACTIVATIONS = {
    "relu6": (lambda g, maps: g("Clip", g("Mul", maps, 1.0), 0.0, 6.0), 2),
    "a low ceiling": (lambda g, maps: g("Clip", maps, 0.0, 0.5), 1),
    "a floor below 0": (lambda g, maps: g("Clip", maps, -0.5, 0.5), 2),
    "swish": (lambda g, maps: g("Mul", maps, g("Sigmoid", maps)), 2),
    "dropout that is off": (lambda g, maps: g.site(g("Relu", maps)), 2),
    "a sum that broadcasts": (lambda g, m: g("Add", m, conv(g, m, window=(6, 6), pads=[0] * 4)), 2),
}


@pytest.mark.parametrize("unbounded", [False, True])
@pytest.mark.parametrize(("between", "quantisers"), ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_whatever_lies_between_two_convolutions(between, quantisers, unbounded):
    g = Tiny("batch", 8, 6, 6)
    fix(g, ends(g, conv(g, between(g, conv(g, g.x)))), 0.08, unbounded=unbounded)
    assert g.operators["QuantizeLinear"] == quantisers and not g.operators["Conv"]


def test_a_pruned_filter_keeps_its_bias():
    g = Tiny("batch", 8, 6)
    weight = g.weights(8, 8, 3) * np.float32([1e-12, 0, *[1] * 6])[:, None, None]
    fix(g, ends(g, g("Conv", g.x, weight, np.full(8, 5, np.float32))))


def test_the_graph_can_still_be_cut_at_a_kept_value():
    g = Tiny("batch", 8, 6, 6)
    name = (block := residual(g, g.x)).name
    fix(g, ends(g, residual(g, block)), kept=[name])
    assert g.operators["QuantizeLinear"] == 1
    before = g.run()
    expose_levels(g.graph, [name])
    (cut,) = find_cuts(g.model, [name], g.probe())
    first, second = cut_stages(g.model, [[name], [g.graph.outputs[0].name]])
    assert list(cut.carried) == [name]
    np.testing.assert_array_equal(*run(second, run(first, g.feed())).values(), before)


def test_what_follows_sampled_dropout_or_raw_numbers_is_not_fixed():
    g = Tiny("batch", WIDE)
    first = g.dense(g.x, WIDE, WIDE)
    second = g.dense(g("LayerNormalization", first, np.ones(WIDE, np.float32)), WIDE, WIDE)
    third = g.dense(g.site(second), WIDE, WIDE)
    g.finish(g.dense(third, WIDE, WIDE))

    def results(*arguments):
        return [layer.result for layer in fixable_layers(g.graph, *arguments)]

    assert results((), False) == [first, second, third]
    assert results(["drop"], False) == [first, second]
    assert results((), True) == [second, third]


def attention(g, bias):
    parts = [g.dense(g.x, WIDE, WIDE) for _ in range(3)]
    options = {"domain": CONTRIB, "num_heads": 4, "scale": 0.2}
    return g.dense(g("MultiHeadAttention", *parts, None, None, bias, **options), WIDE, 8)


def over_pairs(g, hidden, *, causal=False, slope=0.0):
    """[batch, 1, tokens, tokens]"""
    keys = g("Unsqueeze", g("Cast", g.integers("mask"), to=1), [1, 2])
    queries = g("Add", g("Mul", g("Transpose", keys, perm=[0, 1, 3, 2]), 0.0), 1.0)
    seen = g("Mul", queries, keys)
    seen = g("Trilu", seen, upper=0) if causal else seen
    bias = g("Mul", g("Sub", 1.0, seen), hidden)
    return g("Add", bias, g("Mul", g("CumSum", seen, 3), slope))


BIASES = {
    "none": (lambda g: None, True),
    "padding": (lambda g: over_pairs(g, -1e9), True),
    "causal": (lambda g: over_pairs(g, -1e4, causal=True), True),
    "by position": (lambda g: over_pairs(g, -1e9, slope=0.5), False),
}


@pytest.mark.parametrize(("bias", "joins"), BIASES.values(), ids=BIASES)
def test_attention_joins_its_products_where_its_bias_only_hides_keys(bias, joins, monkeypatch):
    g = Tiny("batch", "tokens", WIDE)
    ragged = g.feed

    def with_a_token_in_each_row(*sizes):
        feed = ragged(*sizes)
        feed.get("mask", np.ones((1, 1)))[:, 0] = 1
        return feed

    monkeypatch.setattr(g, "feed", with_a_token_in_each_row)
    fix(g, attention(g, bias(g)), 0.05)
    assert g.operators["QAttention"] == joins
    assert g.operators["MatMulIntegerToFloat"] == (0 if joins else 3)
