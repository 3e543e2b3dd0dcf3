"""Joining self-attention with the three integer products before it, as one operator.

It writes queries, keys and values straight into the layout of the heads, which saves three
calls and three transposes a block.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.cut import extract, names
from edgeuq.graph.edit import (
    CONTRIB,
    Builder,
    constant_of,
    name_of,
    only_reader,
    operand,
    producer,
    take_over,
)
from edgeuq.graph.passes.attention import FILL_IN_FP32
from edgeuq.graph.shapes import Shapes, exposing

_BIAS = 5  # among MultiHeadAttention's inputs
_LONGEST_PROBE = 2048  # in tokens
_HIDDEN = -1e4  # a bias this low leaves a key no weight


def plain_masks(
    model: ir.Model, shapes: Shapes, longest: int, scratch: Path
) -> dict[str, str | None]:
    """The attention biases that only hide keys, alike for all heads.

    Each comes with the input whose zeros are just what it hides, if there is one.
    """
    biases = {_bias(node) for node in model.graph if node.op_type == "MultiHeadAttention"}
    fitting = names(
        each for each in biases if each is not None and shapes.axes(each)[:2] == ("batch", 1)
    )
    if not fitting:
        return {}
    part = extract(model, (), fitting)
    feeds = [{n: probe.feed[n] for n in names(part.graph.inputs)} for probe in shapes.probes]
    are_texts = all(each.shape == ["batch", "tokens"] for each in part.graph.inputs)
    if is_seen_whole := are_texts and longest <= _LONGEST_PROBE:
        # A window that slides over the text shows only in a long one.
        repeated = np.arange(longest) * shapes.probes[0].tokens // longest
        feeds.append({name: each[:2, repeated] for name, each in feeds[0].items()})
        for padding, each in enumerate(feeds[-1].values(), 1):  # its own, which tells them apart
            each[1, -padding:] = 0
    with exposing(part, fitting, scratch) as run:
        seen = [run(feed) for feed in feeds]

    def hides_padding(bias: str, mask: str) -> bool:
        return all(((each[bias] == 0) == (each[mask][:, None, None] != 0)).all() for each in seen)

    return {
        name: next((n for n in feeds[0] if is_seen_whole and hides_padding(name, n)), None)
        for name in fitting
        if all(((each[name] == 0) | (each[name] <= _HIDDEN)).all() for each in seen)
    }


def join_attention(graph: ir.Graph, masks: Mapping[str, str | None]) -> None:
    """A model may take twenty nodes to make its bias, so padding is read from the input itself."""
    build, inputs = Builder(graph), {name_of(value): value for value in graph.inputs}
    visible: dict[ir.Value, ir.Value] = {}
    for node in [each for each in graph if each.op_type == "MultiHeadAttention"]:
        build.before, bias = node, _bias(node)
        if bias is not None and name_of(bias) not in masks:
            continue
        padding = inputs.get(masks[name_of(bias)] or "") if bias else None
        if not _reads_own_products(node):
            if bias and padding and bias.shape and bias.shape[2] == 1:  # a shortened last block
                is_token = build("Cast", padding, to=int(ir.DataType.BOOL))
                own = build("Where", is_token, np.float32(0), np.float32(FILL_IN_FP32))
                node.replace_input_with(_BIAS, build("Unsqueeze", own, [1, 2]))
            continue
        if bias is not None and bias not in visible:
            is_visible = padding or build("Equal", build("Squeeze", bias, [1]), np.float32(0))
            visible[bias] = build("Cast", is_visible, to=int(ir.DataType.INT32))
        products = [producer(operand(node, part)) for part in range(3)]
        levels, _, step, _, zero, *_ = products[0].inputs
        weights, scales, biases = (_side_by_side(products, position) for position in (1, 3, 6))
        result, after = node.outputs[0], only_reader(node.outputs[0])
        factors = constant_of(after.inputs[1]) if after and after.op_type == "Mul" else None
        if after and factors is not None and factors.shape == (len(scales) // 3,):
            # The next layer's smoothing, which costs nothing in the values.
            scales[-len(factors) :] *= factors
            biases[-len(factors) :] *= factors
            result = after.outputs[0]
        arguments = (levels, weights, biases, step, scales, bias and visible[bias], zero)
        take_over(result, build("QAttention", *arguments, domain=CONTRIB, **node.attributes))


def _reads_own_products(attention: ir.Node) -> bool:
    """Whether it alone reads three products of one size and one source."""
    if (
        len(attention.outputs) > 1
        or len(attention.inputs) > _BIAS + 1
        or any(attention.inputs[3:_BIAS])
    ):
        return False
    parts = [operand(attention, part) for part in range(3)]
    products = [each.producer() for each in parts if only_reader(each)]
    fixed = [p for p in products if p and p.op_type == "MatMulIntegerToFloat" and len(p.inputs) > 6]
    return len(fixed) == 3 and len({(p.inputs[0], str(operand(p, 1).shape)) for p in fixed}) == 1


def _bias(attention: ir.Node) -> ir.Value | None:
    return attention.inputs[_BIAS] if len(attention.inputs) > _BIAS else None


def _side_by_side(products: list[ir.Node], position: int) -> Array:
    arrays = [constant_of(each.inputs[position]) for each in products]
    return np.concatenate([each for each in arrays if each is not None], axis=-1)
