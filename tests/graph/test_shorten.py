import numpy as np
import pytest

from edgeuq.graph.passes.shorten import shorten
from tests.graph.tiny import WIDTH, Tiny, assert_close

SELECTIONS = {
    "first": lambda g, v: g("Gather", v, 0, axis=1),
    "third": lambda g, v: g("Gather", v, [2], axis=-2),
    "last": lambda g, v: g("Gather", v, -1, axis=1),
    "last but one": lambda g, v: g("Gather", v, -2, axis=1),
    "slice": lambda g, v: g("Slice", v, [1], [2], [1]),
    "slice to the end": lambda g, v: g("Slice", v, [-1], [2**63 - 1], [1], [1]),
}
TOKEN_BY_TOKEN = {
    "residual": lambda g, v: g("Add", v, g("Tanh", v)),
    "bias": lambda g, v: g("Add", v, g.weights(WIDTH)),
    "a value for each row": lambda g, v: g("Mul", v, g("ReduceMax", g.x, [1])),
    "layer norm": lambda g, v: g("LayerNormalization", v, g.weights(WIDTH)),
    "centring": lambda g, v: g("Sub", v, g("ReduceMean", v, [-1])),
    "softmax": lambda g, v: g("Softmax", v),
    "heads": lambda g, v: g("Reshape", g("Softmax", g("Reshape", v, [0, 0, 2, 4])), [0, 0, WIDTH]),
    "transposes": lambda g, v: g("Transpose", g("Transpose", v, perm=[1, 2, 0]), perm=[2, 0, 1]),
    "dropout": lambda g, v: g.site(v),
}
MIXING = {
    "softmax": lambda g, v: g("Softmax", v, axis=1),
    "centring": lambda g, v: g("Sub", v, g("ReduceMean", v, [1])),
    "layer norm": lambda g, v: g("LayerNormalization", v, np.ones(1, np.float32), axis=1),
    "running sum": lambda g, v: g("CumSum", v, 1),
    "values of attention": lambda g, v: g("MatMul", pairs(g, g.x, g.x), v),
}


def pairs(g, queries, keys):
    return g("MatMul", queries, g("Transpose", keys, perm=[0, 2, 1]))


def shortened(g, *outputs):
    """The shapes after a shortening that left the result as it was."""
    shapes, before = g.finish(*outputs), g.run()
    shorten(g.model, shapes)
    shapes = g.probe()
    assert_close(g.run(), before)
    return shapes


@pytest.mark.parametrize("select", SELECTIONS.values(), ids=SELECTIONS)
def test_only_the_token_that_is_read_is_computed(select):
    g = Tiny()
    early = g.dense(g.x)
    assert shortened(g, select(g, g.dense(g("Relu", early)))).axes(early) == ("batch", 1, WIDTH)


@pytest.mark.parametrize("step", TOKEN_BY_TOKEN.values(), ids=TOKEN_BY_TOKEN)
def test_the_selection_passes_what_treats_tokens_separately(step):
    g = Tiny()
    early = g.dense(g.x)
    assert shortened(g, SELECTIONS["third"](g, step(g, early))).axes(early)[1] == 1


@pytest.mark.parametrize("step", MIXING.values(), ids=MIXING)
def test_the_selection_stops_where_tokens_mix(step):
    g = Tiny()
    early = g.dense(g.x)
    late = g.dense(step(g, early))
    shapes = shortened(g, SELECTIONS["third"](g, late))
    assert (shapes.axes(early)[1], shapes.axes(late)[1]) == ("tokens", 1)


def test_attention_keeps_all_its_keys_and_values_and_one_query():
    g = Tiny()
    query, key, value = (g.dense(g.x) for _ in range(3))
    mixed = g("MatMul", g("Softmax", pairs(g, query, key)), value)
    shapes = shortened(g, SELECTIONS["first"](g, mixed))
    assert [shapes.axes(each)[1] for each in (query, key, value)] == [1, "tokens", "tokens"]


@pytest.mark.parametrize(
    "read",
    [
        lambda g, v: [g("Add", SELECTIONS["first"](g, v), SELECTIONS["last"](g, v))],
        lambda g, v: [SELECTIONS["first"](g, v), v],
        lambda g, v: [g("Slice", v, [0], [2], [1])],
        lambda g, v: [g("Gather", v, [0, 1], axis=1)],
        lambda g, v: [g("Gather", v, g("ArgMax", g("ReduceMax", g.x, [0, 2], keepdims=0)), axis=1)],
        lambda g, v: [g("Gather", v, 0, axis=0)],
    ],
    ids=["two readers", "an output", "a longer slice", "two indices", "a computed index", "a row"],
)
def test_anything_but_one_fixed_token_leaves_the_graph_whole(read):
    g = Tiny()
    layer = g.dense(g.x)
    assert shortened(g, *read(g, layer)).axes(layer) == ("batch", "tokens", WIDTH)
