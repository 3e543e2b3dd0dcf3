import numpy as np
import pytest

from edgeuq.graph.passes.attention import fuse_attention
from tests.graph.tiny import WIDTH, Tiny, assert_close


def attention(*, bias=None, scale=0.5, axis=-1, key_heads=2, site=False, merged=True, one=False):
    """Two heads of four units. With `one`, only the first token asks, as after shortening."""
    g = Tiny()

    def by_head(source, heads, order):
        split = g("Reshape", g.dense(source, outputs=4 * heads), [0, 0, heads, 4])
        return g("Transpose", split, perm=order)

    query = by_head(g("Slice", g.x, [0], [1], [1]) if one else g.x, 2, [0, 2, 1, 3])
    key = g("Transpose", by_head(g.x, key_heads, [0, 2, 1, 3]), perm=[0, 1, 3, 2])
    scores = g("MatMul", query, key)
    if scale is not None:
        scores = g("Mul", scores, scale)
    if bias:
        padding = g("Mul", g("Sub", 1.0, g("Cast", g.integers("mask"), to=1)), -1e9)
        added = g("Unsqueeze", padding, [1, 2])
        if bias == "full":
            pairs = g("MatMul", g.x, g("Transpose", g.x, perm=[0, 2, 1]))
            added = g("Add", added, g("Unsqueeze", pairs, [1]))
        scores = g("Add", scores, added)
    weights = g("Softmax", scores, axis=axis)
    mixed = g("MatMul", g.site(weights) if site else weights, by_head(g.x, key_heads, [0, 2, 1, 3]))
    if merged:
        mixed = g("Reshape", g("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])
    return g, mixed, weights


FUSED = {
    "plain": {},
    "unscaled": {"scale": None},
    "padded": {"bias": "padding"},
    "a bias for each pair of tokens": {"bias": "full"},
    "one query": {"bias": "padding", "one": True},
    "dropout that is not sampled": {"site": True},
    "heads left apart": {"merged": False},
}
LEFT = {
    "sampled dropout": {"site": True},
    "softmax over queries": {"axis": 2},
    "keys shared between heads": {"key_heads": 1},
    "a negative scale": {"scale": -0.5},
    "a scale for each head": {"scale": np.float32([0.5, 2]).reshape(2, 1, 1)},
}


@pytest.mark.parametrize("options", FUSED.values(), ids=FUSED)
def test_attention_becomes_one_operator_with_the_same_result(options):
    g, mixed, _ = attention(**options)
    shapes, name, before = g.finish(mixed), mixed.name, g.run()
    assert fuse_attention(g.model, shapes, sampled=["elsewhere"]) == 1
    assert (g.operators["MultiHeadAttention"], g.operators["Softmax"]) == (1, 0)
    assert g.operators["Expand"] == (options.get("bias") == "padding" and "one" not in options)
    assert g.graph.outputs[0].name == name
    assert_close(g.run(), before)


def test_the_transposes_around_attention_go_with_it():
    g, mixed, _ = attention()
    fuse_attention(g.model, g.finish(mixed), ())
    assert g.operators["Transpose"] == 0


@pytest.mark.parametrize("options", LEFT.values(), ids=LEFT)
def test_what_the_operator_cannot_compute_stays_written_out(options):
    g, mixed, _ = attention(**options)
    shapes, before = g.finish(mixed), g.operators
    assert fuse_attention(g.model, shapes, sampled=["drop"]) == 0
    assert g.operators == before


def test_weights_that_something_else_reads_stay():
    g, mixed, weights = attention()
    assert fuse_attention(g.model, g.finish(mixed, g("Neg", weights)), ()) == 0


def test_a_softmax_over_classes_is_not_attention():
    g = Tiny("batch", WIDTH)
    assert fuse_attention(g.model, g.finish(g.dense(g("Softmax", g.dense(g.x)))), ()) == 0
