"""What is learnt of a graph without changing it: shapes, layers, blocks and work."""

import numpy as np
import onnx_ir as ir
import pytest

from edgeuq.graph.structure import find_blocks, weighted_layers, work
from tests.graph.tiny import PROBED, WIDTH, Tiny

LAYOUTS = {
    "input": (lambda g: g.x, ("batch", "tokens", WIDTH), 0),
    "moved": (lambda g: g("Transpose", g.x, perm=[1, 0, 2]), ("tokens", "batch", WIDTH), 1),
    "computed": (lambda g: g("Reshape", g.x, g("Shape", g.x)), ("batch", "tokens", WIDTH), 0),
    "as wide as a probe": (lambda g: g.dense(g.x, outputs=2), ("batch", "tokens", 2), 0),
    "folded": (lambda g: g("Reshape", g.x, [-1, WIDTH]), ("other", WIDTH), None),
    "flattened": (lambda g: g("Flatten", g.x), ("batch", "other"), None),
    "sizes": (lambda g: g("Shape", g.x), (3,), None),
    "rows by rows": (lambda g: g("Einsum", g.x, g.x, equation="atw,btw->ab"), ("batch",) * 2, None),
}


@pytest.mark.parametrize(("make", "axes", "batch_axis"), LAYOUTS.values(), ids=LAYOUTS)
def test_probes_tell_what_each_axis_is(make, axes, batch_axis):
    g = Tiny()
    shapes = g.finish(g("Identity", value := make(g)))
    assert (shapes.axes(value), shapes.batch_axis(value)) == (axes, batch_axis)


def test_only_a_length_that_equals_the_texts_is_named_tokens_in_the_graph():
    g = Tiny()
    same, longer = g("Relu", g.x), g("Pad", g.x, [0, 1, 0, 0, 1, 0])
    shapes = g.finish(same, longer)
    assert (shapes.spare_tokens(same), shapes.spare_tokens(longer)) == (0, 2)
    assert shapes.values_per_row(longer) == (PROBED[0][1] + 2) * WIDTH
    assert same.shape == ir.Shape(["batch", "tokens", WIDTH]) and same.dtype == ir.DataType.FLOAT
    assert longer.shape[1].value is None


def test_peaks_are_the_largest_magnitudes_that_any_probe_multiplied():
    g = Tiny()
    shapes = g.finish(g("Relu", g.dense(g.x)))
    tokens = np.concatenate([probe.feed["x"].reshape(-1, WIDTH) for probe in shapes.probes])
    assert list(shapes.peaks) == ["x"]
    np.testing.assert_array_equal(shapes.peaks["x"], np.abs(tokens).max(axis=0))


def test_a_layer_multiplies_rows_by_weights():
    g = Tiny()
    layer = g("MatMul", g.x, g.dense(g.weights(WIDTH, WIDTH)))
    g.finish(g("MatMul", layer, g("Transpose", g.x, perm=[0, 2, 1])))
    assert weighted_layers(g.graph) == [layer.producer()]


def test_blocks_are_the_largest_run_of_like_siblings():
    g = Tiny()
    ends = [g.x]
    for scope in ("stem.0", "stem.1", "body.layer.1", "body.layer.2", "body.layer.10"):
        ends.append(g.block(ends[-1], scope))
    g.finish(g.dense(ends[-1]))
    blocks = find_blocks(g.graph)
    assert [(block.output, len(block.nodes)) for block in blocks] == [(v, 4) for v in ends[3:]]


@pytest.mark.parametrize("scopes", ["net.0 net.1 net.2", "net.0.a net.0.b net.1.c net.1.d"])
def test_single_layers_and_unlike_siblings_are_no_blocks(scopes):
    g = Tiny()
    value = g.x
    for g.scope in scopes.split():
        value = g.dense(value)
    g.finish(g("Relu", value))
    assert find_blocks(g.graph) == []


def test_work_counts_the_multiply_adds_of_the_first_probe():
    g = Tiny("batch", 3, 4, 4)
    maps = g("Conv", g.x, g.weights(5, 3, 2, 2))
    flat = g("Reshape", active := g("Relu", maps), [-1, 45])
    shapes = g.finish(scores := g.dense(flat, 45, 7))
    rows = PROBED[0][0]
    found = [work([value.producer()], shapes) for value in (maps, active, scores)]
    assert found == [rows * 45 * 12, rows * 45, rows * 45 * 7]
    assert work(g.graph, shapes) == sum(found)
    assert work([flat.producer()], shapes) == 1  # never 0, since shares divide by it
