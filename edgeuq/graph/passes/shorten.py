"""Computing only what the head reads.

A classifier that reads one token still has its last block computed for all of them. Here that
selection moves up through every operation that treats tokens separately, which leaves the last
block with little more than its keys and values to compute in full.
"""

import math

import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, downstream, operand, prune
from edgeuq.graph.shapes import Shapes

_ELEMENTWISE = frozenset(
    "Abs Add Cast Clip Div Elu Erf Exp Gelu HardSigmoid HardSwish Identity IsNaN "
    "LeakyRelu Log Max Min Mul Neg Pow Reciprocal Relu Sigmoid Softplus Sqrt Sub Tanh "
    "Where".split()
)
_END = 2**63 - 1

Selection = tuple[int, int]  # an axis, and the one index along it that is read
Use = tuple[ir.Node, int]


def shorten(model: ir.Model, shapes: Shapes) -> None:
    graph = model.graph
    from_rows = downstream(graph, graph.inputs)
    wanted: dict[Use, Selection] = {}
    narrowed: dict[ir.Node, Selection] = {}
    for node in reversed(graph):
        output = node.outputs[0]
        if output not in from_rows or output not in shapes:
            continue
        if selection := _selection_made_by(node, shapes):
            wanted[node, 0] = selection
            continue
        # A node is narrowed only if all who read it want the same single position.
        plans = {wanted.get((use.node, use.idx)) for use in output.uses()}
        only = plans.pop() if len(plans) == 1 and not output.is_graph_output() else None
        if only and (axes := _input_axes(node, only[0], shapes)) is not None:
            narrowed[node] = only
            wanted.update({(node, position): (axis, only[1]) for position, axis in axes.items()})
    _rewrite(graph, wanted, narrowed, shapes)
    prune(model)


def _rewrite(
    graph: ir.Graph,
    wanted: dict[Use, Selection],
    narrowed: dict[ir.Node, Selection],
    shapes: Shapes,
) -> None:
    build = Builder(graph)
    for (node, position), (axis, index) in wanted.items():
        build.before = node
        value = operand(node, position)
        if node in narrowed and value.producer() not in narrowed:
            one = build("Slice", value, [index], [index + 1 or _END], [axis])
            node.replace_input_with(position, one)
        elif node not in narrowed and value.producer() in narrowed:
            _select_first(node, build)
    for node, (axis, _) in narrowed.items():
        if node.op_type == "Reshape":
            node.replace_input_with(1, build.constant(_narrow_shape(node, axis, shapes)))


def _select_first(node: ir.Node, build: Builder) -> None:
    """The position that this node selects is now the only one there is."""
    index = constant_of(node.inputs[1])
    assert index is not None
    node.replace_input_with(1, build.constant(index * 0))
    if node.op_type == "Slice":
        node.replace_input_with(2, build.constant(index * 0 + 1))


def _selection_made_by(node: ir.Node, shapes: Shapes) -> Selection | None:
    if node.op_type not in ("Gather", "Slice") or operand(node, 0) not in shapes:
        return None
    arguments = [constant_of(value) for value in node.inputs[1:] if value is not None]
    numbers = [int(each.item()) for each in arguments if each is not None and each.size == 1]
    if len(numbers) < len(arguments):
        return None
    if node.op_type == "Gather":
        index, axis = numbers[0], node.attributes.get_int("axis", 0)
    else:
        index, end, axis, step = [*numbers, *(0, 1)[len(numbers) - 2 :]]
        if step != 1 or not (end >= 2**31 - 1 if index == -1 else end == index + 1):
            return None
    axes = shapes.axes(operand(node, 0))
    return None if axes[axis] in (1, "batch", "other") else (axis % len(axes), index)


def _input_axes(node: ir.Node, axis: int, shapes: Shapes) -> dict[int, int] | None:
    """The axis to narrow in each input that has one; None if the node mixes along `axis`."""
    if node.domain or any(extra.uses() for extra in node.outputs[1:]):
        return None
    rank = len(shapes.axes(node.outputs[0]))
    if node.op_type in _ELEMENTWISE:
        return _broadcast_axes(node, axis - rank, shapes)
    if node.op_type == "MatMul" and min(len(shapes.axes(operand(node, i))) for i in (0, 1)) > 1:
        if axis == rank - 2:
            return {0: len(shapes.axes(operand(node, 0))) - 2}
        return _broadcast_axes(node, axis - rank, shapes) if axis < rank - 2 else None
    if node.op_type in ("Softmax", "LogSoftmax"):
        return {0: axis} if axis != node.attributes.get_int("axis", -1) % rank else None
    if node.op_type == "LayerNormalization":
        return {0: axis} if axis < node.attributes.get_int("axis", -1) % rank else None
    if node.op_type == "ReduceMean" and node.attributes.get_int("keepdims") != 0:
        reduced = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
        return {0: axis} if reduced is not None and axis not in reduced % rank else None
    if node.op_type == "Transpose":
        return {0: node.attributes.get_ints("perm", range(rank)[::-1])[axis]}
    if node.op_type == "Reshape" and _narrow_shape(node, axis, shapes):
        return _reshaped_axis(node, axis, shapes)
    return None


def _broadcast_axes(node: ir.Node, from_end: int, shapes: Shapes) -> dict[int, int]:
    layouts = {i: shapes.axes(value) for i, value in enumerate(node.inputs) if value is not None}
    return {
        position: len(axes) + from_end
        for position, axes in layouts.items()
        if len(axes) >= -from_end and axes[from_end] != 1
    }


def _reshaped_axis(node: ir.Node, axis: int, shapes: Shapes) -> dict[int, int] | None:
    """An axis survives a reshape if its size, and the size of all before it, stay the same."""
    pairs = list(zip(shapes.sizes(operand(node, 0)), shapes.sizes(node.outputs[0]), strict=True))
    for source in range(len(pairs[0][0])):
        if all(
            old[source] == new[axis] and math.prod(old[:source]) == math.prod(new[:axis])
            for old, new in pairs
        ):
            return {0: source}
    return None


def _narrow_shape(node: ir.Node, axis: int, shapes: Shapes) -> list[int] | None:
    axes = [1 if i == axis else size for i, size in enumerate(shapes.axes(node.outputs[0]))]
    shape = [size if isinstance(size, int) else -1 for size in axes]
    return shape if shape.count(-1) <= 1 else None
