"""Merging layers that read the same value, such as attention's query, key and value."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import Builder, constant_of, operand, prune, take_over

Layer = tuple[ir.Node, Array, Array]  # the node that adds the bias, the weights, and the bias


def merge_siblings(model: ir.Model) -> None:
    """One wide product and a split, which on a short text costs less than several small ones."""
    families: dict[ir.Value, list[tuple[ir.Node, Layer]]] = defaultdict(list)
    for node in model.graph:
        if layer := _biased_layer(node):
            families[operand(node, 0)].append((node, layer))
    build = Builder(model.graph)
    for source, family in families.items():
        if len(family) < 2:
            continue
        build.before = family[0][0]
        adds, weights, biases = zip(*(layer for _, layer in family), strict=True)
        merged = build("Add", build("MatMul", source, np.hstack(weights)), np.hstack(biases))
        parts = build.split(merged, [len(bias) for bias in biases])
        for add, part in zip(adds, parts, strict=True):
            take_over(add.outputs[0], part)
    prune(model)


def _biased_layer(node: ir.Node) -> Layer | None:
    users = node.outputs[0].consumers()
    if node.op_type != "MatMul" or len(users) != 1 or users[0].op_type != "Add":
        return None
    weight = constant_of(node.inputs[1])
    bias = constant_of(users[0].inputs[users[0].inputs[0] is node.outputs[0]])
    if weight is None or bias is None or weight.ndim != 2 or bias.shape != weight.shape[1:]:
        return None
    return users[0], weight, bias
