"""The form of a model's output, and the views beside it."""

import numpy as np
import pytest
from scipy.special import expit, softmax

from edgeuq.graph.passes.outputs import (
    final_activation,
    join_outputs,
    set_output,
    to_log_concentrations,
    to_log_variance,
)
from edgeuq.graph.passes.views import add_views
from edgeuq.graph.structure import find_blocks
from tests.graph.tiny import WIDTH, Tiny, assert_close, run


@pytest.mark.parametrize(
    ("steps", "activation"),
    [
        ("Softmax", "softmax"),
        ("LogSoftmax", "log-softmax"),
        ("Softmax Log", "log-softmax"),
        ("Sigmoid Flatten Identity", "sigmoid"),
        ("Sigmoid Identity Log", "log-sigmoid"),
        ("", None),
        ("Softmax Neg", None),
        ("Exp Log", None),
    ],
)
def test_the_final_activation_and_its_input_are_found(steps, activation):
    g = Tiny("batch", WIDTH)
    value = logits = g.dense(g.x)
    for step in steps.split():
        value = g(step, value)
    found = final_activation(g.graph, g.finish(value))
    assert found == (activation, logits if activation else value)


def test_a_softmax_over_rows_is_no_activation():
    g = Tiny("batch", WIDTH)
    assert final_activation(g.graph, g.finish(g("Softmax", g.x, axis=0)))[0] is None


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("holds", ["logits", "probabilities", "log-probabilities"])
def test_any_output_becomes_logits_with_the_same_probabilities(holds, binary):
    width = 1 if binary else 3
    g = Tiny("batch", 1, width)
    logits = np.float32([[-2, 0, 1], [0.5, 3, -1]])[:, :width]
    expected = np.hstack([expit(-logits), expit(logits)]) if binary else softmax(logits, axis=1)
    chances = expected[:, -width:]
    given = {"logits": logits, "probabilities": chances, "log-probabilities": np.log(chances)}
    set_output(g.graph, g.x, width, holds=holds, binary=binary)
    assert_close(softmax(g.run({"x": given[holds][:, None]}), axis=1), expected)


def test_a_probability_of_zero_in_float64_gives_a_finite_float32_logit():
    g = Tiny("batch", 2)
    set_output(g.graph, g("Cast", g.x, to=11), 2, holds="probabilities")
    logits = g.run({"x": np.float32([[0, 1]])})
    assert logits.dtype == np.float32 and -100 < logits[0, 0] < -80 and logits[0, 1] == 0


@pytest.mark.parametrize(
    ("rewrite", "holds", "expected"),
    [
        (to_log_concentrations, "concentration", np.log([2, 3])),
        (to_log_concentrations, "evidence", np.log([3, 4])),
        (to_log_concentrations, "log-concentration", [2, 3]),
        (to_log_variance, "variance", [2, np.log(3)]),
        (to_log_variance, "std", [2, np.log(9)]),
        (to_log_variance, "log-variance", [2, 3]),
    ],
)
def test_positive_parameters_become_logarithms(rewrite, holds, expected):
    g = Tiny("batch", 2)
    g.finish(g("Identity", g.x))
    rewrite(g.graph, holds)
    assert_close(g.run({"x": np.float32([[2, 3]])}), np.array([expected]))


def test_separate_outputs_become_columns_in_the_order_given():
    g = Tiny("batch", 2)
    first, second = g("Gather", g.x, 0, axis=1), g("Gather", g.x, [1], axis=1)
    g.finish(first, second)
    join_outputs(g.graph, [second, first])
    assert len(g.graph.outputs) == 1
    assert_close(g.run(), g.feed()["x"][:, ::-1])


def views_of(g, output, *seen, mask=None):
    """The views, and then the values of `seen`."""
    shapes = g.finish(output, *seen)
    views = add_views(g.graph, shapes, find_blocks(g.graph), mask)
    results = run(g.model, g.feed())
    return {view: results[name] for view, name in views.items()}, *(results[v.name] for v in seen)


@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_middle_view_averages_a_block_over_tokens_without_padding(tokens_first):
    g = Tiny()
    mask = g.integers("mask")
    ends = [g("Transpose", g.x, perm=[1, 0, 2]) if tokens_first else g.x]
    for number in range(3):
        ends.append(g.block(ends[-1], f"layer.{number}"))
    features = g("Gather", ends[-1], 0, axis=int(not tokens_first))
    views, middle, last = views_of(g, g.dense(g.site(features)), ends[2], features, mask=mask)
    rows = zip(middle.swapaxes(0, 1) if tokens_first else middle, g.feed()["mask"], strict=True)
    assert_close(views["middle"], np.stack([row[kept == 1].mean(axis=0) for row, kept in rows]))
    assert_close(views["last"], last)
    assert g.graph.outputs[-2].producer().inputs[0] is features  # before its dropout


def test_the_view_of_a_convolution_has_one_entry_a_channel():
    g = Tiny("batch", 3, 6, 6)
    maps = g("Conv", g.x, g.weights(4, 3, 2, 2))
    scores = g.dense(g("Flatten", g("Conv", maps, g.weights(2, 4, 5, 5))), 2, 2)
    views, seen = views_of(g, scores, maps)
    assert_close(views["middle"], seen.mean(axis=(2, 3)))


def test_a_graph_has_only_the_views_that_it_has_a_place_for():
    bare, single, folded = Tiny(), Tiny(), Tiny()
    assert list(views_of(bare, bare("Relu", bare.x))[0]) == []
    assert list(views_of(single, single.dense(single.x))[0]) == ["last"]
    assert list(views_of(folded, folded.dense(folded("Reshape", folded.x, [-1, WIDTH])))[0]) == []
