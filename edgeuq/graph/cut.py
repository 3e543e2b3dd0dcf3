"""Cutting a graph in two. What crosses the cut is an output of one and an input of the other."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from edgeuq.graph.edit import downstream, name_of, operands, prune
from edgeuq.graph.shapes import Shapes


def crossing(
    graph: ir.Graph, first_nodes: Iterable[ir.Node], shapes: Shapes
) -> tuple[list[ir.Node], list[ir.Value]]:
    """The nodes from `first_nodes` onward, and the values that they need from before.

    Only values with one entry per row cross, so that rows can be repeated or dropped at the
    cut. Anything else, such as a size or a flattened batch, is computed again after it.
    """
    after = set(first_nodes)
    for node in graph:
        if any(value.producer() in after for value in operands(node)):
            after.add(node)
    from_rows = downstream(graph, graph.inputs)
    crosses = set(graph.inputs) | {v for v in from_rows if shapes.batch_axis(v) is not None}
    crosses -= _row_numbers(graph, shapes)
    for node in reversed(graph):
        if node in after:
            earlier = [value.producer() for value in operands(node) if value not in crosses]
            after.update(each for each in earlier if each is not None)
    nodes = [node for node in graph if node in after]
    needed = (value for node in nodes for value in operands(node) if value in crosses)
    return nodes, list(dict.fromkeys(v for v in needed if v.producer() not in after))


def _row_numbers(graph: ir.Graph, shapes: Shapes) -> set[ir.Value]:
    """Indices such as those of `x[arange(rows), last]`, which hold a row's place in its batch."""
    ranges = [node.outputs[0] for node in graph if node.op_type == "Range"]
    reached = downstream(graph, [each for each in ranges if shapes.batch_axis(each) is not None])
    return {v for v in reached if shapes.dtype(v) in (ir.DataType.INT64, ir.DataType.INT32)}


def extract(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """A copy that computes `outputs` from `inputs`, and takes only the inputs that it reads."""
    part = model.clone()
    graph = part.graph
    values = ir.convenience.create_value_mapping(graph)
    graph.outputs[:] = [values[name] for name in outputs]
    for name in inputs:
        old = values[name]
        if not old.is_graph_input():
            new = ir.val(name, type=old.type, shape=old.shape)
            old.name = f"{name}.before"
            old.replace_all_uses_with(new)
            graph.inputs.append(new)
    prune(part)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return part


def names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(name_of(value) for value in values)
