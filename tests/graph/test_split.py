"""Cutting a graph into an encoder and a head that draws, or into stages."""

import numpy as np
import pytest

from edgeuq.graph.cut import crossing, extract, names
from edgeuq.graph.exits import cut_stages, find_cuts
from edgeuq.graph.split import ENCODER_FILE, HEAD_FILE, head_share, split
from tests.graph.tiny import UNSEEN, WIDTH, Tiny, assert_close, operators, run

DRAWS = 3


def pooled(g, value):
    return g.dense(g("ReduceMean", value, [1], keepdims=0), outputs=2)


def on_features(g, drop):
    return g.dense(drop(g("ReduceMean", g.dense(g.x), [1], keepdims=0)), outputs=2)


def twice_over_tokens(g, drop):
    return pooled(g, drop(g("Tanh", g.dense(drop(g.dense(g.x))))))


def beside_a_skip_connection(g, drop):
    hidden = g.dense(g.x)
    return pooled(g, g("Add", hidden, g("Tanh", drop(hidden))))


def with_tokens_first(g, drop):
    hidden = drop(g("Tanh", drop(g("Transpose", g.dense(g.x), perm=[1, 0, 2]))))
    return g.dense(g("ReduceMean", hidden, [0], keepdims=0), outputs=2)


def before_a_size_from_the_encoder(g, drop):
    hidden = g.dense(g.x)
    sizes = g("Shape", hidden)
    return pooled(g, g("Reshape", g.dense(g("Reshape", drop(hidden), [-1, WIDTH])), sizes))


def before_row_numbers(g, drop):
    """`hidden[arange(rows), 1]`, whose indices must count the repeated rows."""
    hidden = g.dense(g.x)
    rows = g("Unsqueeze", g("Range", 0, g("Gather", g("Shape", hidden), 0), 1), [1])
    places = g("Concat", rows, g("Add", g("Mul", rows, 0), 1), axis=1)
    return g.dense(g("GatherND", drop(hidden), places), outputs=2)


def on_the_input(g, drop):
    return pooled(g, drop(g.x))


def run_split(parts, feed):
    for model in (parts.models[stage.file] for stage in parts.stages):
        feed = feed | run(model, feed)
    return run(parts.models[HEAD_FILE], feed)


@pytest.mark.parametrize(
    "network",
    [
        on_features,
        twice_over_tokens,
        beside_a_skip_connection,
        with_tokens_first,
        before_a_size_from_the_encoder,
        before_row_numbers,
        on_the_input,
    ],
)
def test_each_draw_equals_the_whole_model_with_that_mask(network):
    g, sites = Tiny(), []

    def mark(value):
        sites.append(f"site{len(sites)}")
        return g.site(value, sites[-1])

    shapes = g.finish(network(g, mark))
    parts, rng = split(g.model, sites, shapes), np.random.default_rng(1)
    assert [(each.key, each.rate) for each in parts.head.noise] == [(name, 0.25) for name in sites]
    assert len(parts.stages) == (network is not on_the_input)
    # Masks are kept for longer texts than the batch has, and the head cuts them.
    masks = {
        each.input: rng.choice(np.float32([0, 2]), (DRAWS, *each.sizes(UNSEEN[1] + 3)))
        for each in parts.head.noise
    }
    samples = run_split(parts, g.feed() | masks)["samples"]
    assert samples.shape == (UNSEEN[0], DRAWS, 2) and samples.std(axis=1).min() > 0
    for draw in range(DRAWS):
        assert_close(samples[:, draw], with_masks(network, [m[draw] for m in masks.values()]))


def with_masks(network, masks):
    g = Tiny()

    def multiply(value):
        mask = masks.pop(0)
        mask = mask[: UNSEEN[1]] if mask.ndim > 1 else mask
        return g("Mul", value, mask[:, None] if network is with_tokens_first else mask)

    g.graph.outputs.append(network(g, multiply))
    return g.run()


@pytest.mark.parametrize("sampled", [[], ["late"]])
def test_the_head_is_the_last_layer_unless_an_earlier_site_is_sampled(sampled):
    g = Tiny("batch", WIDTH)
    hidden = g.dense(g.site(g.dense(g.x), "early"))
    shapes = g.finish(g.dense(g.site(hidden, "late"), outputs=2))
    parts = split(g.model, sampled, shapes)
    assert [operators(parts.models[name])["MatMul"] for name in (ENCODER_FILE, HEAD_FILE)] == [2, 1]
    assert [each.key for each in parts.head.noise] == sampled
    assert parts.head.work == head_share(g.graph, sampled, shapes) == pytest.approx(16 / 144)
    assert head_share(g.graph, ["early"], shapes) == pytest.approx(80 / 144)
    feed = g.feed() | {"mask.0": np.ones((1, WIDTH), np.float32)}
    assert_close(run_split(parts, feed)["samples"], g.run()[:, None])


def test_whole_channels_share_one_entry_of_a_mask():
    g = Tiny("batch", 3, 4, 4)
    shapes = g.finish(g.dense(g("Flatten", g.site(g("Relu", g.x), channels=True)), 48, 2))
    assert split(g.model, ["drop"], shapes).head.noise[0].shape == (3, 1, 1)


def test_a_view_inside_the_head_is_of_the_first_draw():
    g = Tiny("batch", WIDTH)
    view = g("Tanh", g.site(g.dense(g.x)))
    shapes = g.finish(g.dense(view, outputs=2), view)
    masks = np.float32([[1] * WIDTH, [0] * WIDTH])
    found = run_split(split(g.model, ["drop"], shapes), g.feed() | {"mask.0": masks})
    assert_close(found[view.name], run(g.model, g.feed())[view.name])


def test_only_values_with_one_entry_a_row_cross_a_cut():
    g = Tiny()
    hidden = g.dense(g.x)
    sizes, flat = g("Shape", hidden), g("Reshape", hidden, [-1, WIDTH])
    restored = g("Reshape", flat, sizes)
    nodes, crosses = crossing(g.graph, [restored.producer()], g.finish(restored))
    assert crosses == [hidden]
    assert [node.op_type for node in nodes] == ["Shape", "Reshape", "Reshape"]


def test_a_part_takes_only_what_it_reads_and_leaves_the_whole_alone():
    g = Tiny()
    hidden = g.dense(g.x)
    g.finish(result := g("Relu", hidden))
    part = extract(g.model, ["x", hidden.name], [result.name])
    assert names(part.graph.inputs) == (hidden.name,) and not part.graph.initializers
    assert (operators(part), g.operators) == ({"Relu": 1}, {"MatMul": 1, "Relu": 1})


def test_stages_carry_what_later_blocks_need_and_give_the_same_result():
    g = Tiny()
    mask, ends = g("Unsqueeze", g("Cast", g.integers("mask"), to=1), [2]), [g.x]
    for number in range(3):
        ends.append(g.block(g("Mul", ends[-1], mask), f"layer.{number}"))
    shapes, outputs = g.finish(ends[-1]), names(ends[1:])
    cuts = find_cuts(g.model, [*outputs, "gone"], shapes)
    assert [cut.block for cut in cuts] == [1, 2]  # after the last, there is nothing to skip
    assert [cut.depth for cut in cuts] == pytest.approx([1 / 3, 2 / 3], abs=0.02)
    assert [cut.carried for cut in cuts] == [{name: 0, mask.name: 0} for name in outputs[:2]]

    known = g.feed()
    for stage in cut_stages(g.model, [*(list(cut.carried) for cut in cuts), outputs[-1:]]):
        assert operators(stage)["MatMul"] == 2
        known |= run(stage, known)
    assert_close(known[outputs[-1]], g.run())
