"""Peephole rewrites: GELU in the order that ONNX Runtime fuses, and no idle reshapes."""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import constant_of, operand, producer, prune
from edgeuq.graph.shapes import Shapes


def reorder_gelu(graph: ir.Graph) -> None:
    """`x * (0.5 * (erf + 1))` becomes `(x * (erf + 1)) * 0.5`, which is exactly equal."""
    for erf in (node for node in graph if node.op_type == "Erf"):
        chain = [erf]
        while len(chain) < 4 and len(users := chain[-1].outputs[0].consumers()) == 1:
            chain.append(users[0])
        if [node.op_type for node in chain] != ["Erf", "Add", "Mul", "Mul"]:
            continue
        _, add, halve, gate = chain
        half, x = _other_input(halve, add), _other_input(gate, halve)
        scaled = erf.inputs[0] and erf.inputs[0].producer()
        if constant_of(half) is not None and scaled and x in scaled.inputs:
            for node, inputs in ((halve, (x, add.outputs[0])), (gate, (halve.outputs[0], half))):
                for position, value in enumerate(inputs):
                    node.replace_input_with(position, value)


def is_gelu(value: ir.Value) -> bool:
    """Whether a value comes from GELU, as one operator or as `reorder_gelu` leaves it."""
    steps, node = [], value.producer()
    for position in (0, 1, 0, 0):
        if node is None:
            break
        steps.append(node.op_type)
        source = node.inputs[position] if position < len(node.inputs) else None
        node = source.producer() if source else None
    halved = steps == ["Mul", "Mul", "Add", "Erf"] and constant_of(producer(value).inputs[1]) == 0.5
    return steps[:1] == ["Gelu"] or bool(np.all(halved))


def _other_input(node: ir.Node, previous: ir.Node) -> ir.Value | None:
    return node.inputs[node.inputs[0] is previous.outputs[0]]


def drop_idle_reshapes(model: ir.Model, shapes: Shapes) -> None:
    for reshape in [node for node in model.graph if node.op_type == "Reshape"]:
        result = source = reshape.outputs[0]
        while (step := source.producer()) is not None and step.op_type == "Reshape":
            source = operand(step, 0)
            is_idle = source in shapes and shapes.sizes(source) == shapes.sizes(result)
            if is_idle and not result.is_graph_output():
                result.replace_all_uses_with(source)
                break
    prune(model)
