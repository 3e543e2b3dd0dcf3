"""Joining self-attention with the three integer products before it, as one operator.

It writes queries, keys and values straight into the layout of the heads, which saves three
calls and three transposes a block.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.cut import extract, names
from edgeuq.graph.edit import CONTRIB, Builder, constant_of, name_of, operand, producer, take_over
from edgeuq.graph.int8.layers import only_reader
from edgeuq.graph.shapes import Shapes, exposing

_BIAS = 5  # among MultiHeadAttention's inputs
_HIDDEN = -1e4  # a bias this low leaves a key no weight


def plain_masks(model: ir.Model, shapes: Shapes, scratch: Path) -> set[str]:
    """The attention biases that only hide keys, alike for all heads."""
    biases = {_bias(node) for node in model.graph if node.op_type == "MultiHeadAttention"}
    fitting = names(
        each for each in biases if each is not None and shapes.axes(each)[:2] == ("batch", 1)
    )
    if not fitting:
        return set()
    part = extract(model, (), fitting)
    with exposing(part, fitting, scratch) as run:
        seen = [run({n: p.feed[n] for n in names(part.graph.inputs)}) for p in shapes.probes]
    return {
        name
        for name in fitting
        if all(((each[name] == 0) | (each[name] <= _HIDDEN)).all() for each in seen)
    }


def join_attention(graph: ir.Graph, masks: Collection[str]) -> None:
    build = Builder(graph)
    visible: dict[ir.Value, ir.Value] = {}
    for node in list(graph):
        if node.op_type != "MultiHeadAttention" or not _reads_own_products(node):
            continue
        build.before, bias = node, _bias(node)
        if bias is not None and bias not in visible:
            if name_of(bias) not in masks:
                continue
            is_visible = build("Equal", build("Squeeze", bias, [1]), np.float32(0))
            visible[bias] = build("Cast", is_visible, to=int(ir.DataType.INT32))
        products = [producer(operand(node, part)) for part in range(3)]
        levels, _, step, _, zero, *_ = products[0].inputs
        weights, scales, biases = (_side_by_side(products, position) for position in (1, 3, 6))
        arguments = (levels, weights, biases, step, scales, bias and visible[bias], zero)
        take_over(
            node.outputs[0], build("QAttention", *arguments, domain=CONTRIB, **node.attributes)
        )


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
