"""Extra outputs of one vector a row, for parts that are fitted where no graph can be edited."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, operand
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import mark_of
from edgeuq.graph.structure import RepeatedBlock, weighted_layers


def add_views(
    graph: ir.Graph,
    shapes: Shapes,
    blocks: Sequence[RepeatedBlock],
    attention_mask: ir.Value | None,
) -> dict[str, str]:
    """Add the views `last` and `middle` as outputs, where the graph has such a place."""
    layers = weighted_layers(graph)
    places: dict[str, tuple[ir.Value, ir.Node]] = {}
    if layers:
        places["last"] = (_before_dropout(operand(layers[-1], 0)), layers[-1])
    if blocks:
        middle = blocks[(len(blocks) - 1) // 2]
        places["middle"] = (middle.output, [n for n in layers if n in middle.nodes][-1])
    elif len(layers) > 1:
        layer = layers[(len(layers) - 1) // 2]
        places["middle"] = (_before_dropout(operand(layer, 0)), layer)

    build = Builder(graph)
    views = {}
    for view, (value, layer) in places.items():
        channels_first = layer.op_type == "Conv"
        if pooled := _pool(build, value, shapes, channels_first, attention_mask):
            pooled.name = views[view] = f"view.{view}"
            graph.outputs.append(pooled)
    return views


def _before_dropout(value: ir.Value) -> ir.Value:
    while (node := value.producer()) is not None and mark_of(node):
        value = operand(node, 0)
    return value


def _pool(
    build: Builder, value: ir.Value, shapes: Shapes, channels_first: bool, mask: ir.Value | None
) -> ir.Value | None:
    """Average over every axis but the batch and the units, leaving padding out."""
    batch = shapes.batch_axis(value)
    if batch is None or shapes.dtype(value) != ir.DataType.FLOAT or len(shapes.axes(value)) < 2:
        return None
    axes = shapes.axes(value)
    units = 1 if channels_first else len(axes) - 1
    if not isinstance(axes[units], int):
        return None
    others = [axis for axis in range(len(axes)) if axis not in (batch, units)]
    if not others:
        return build("Identity", value)
    lengths = [sizes[others[0]] for sizes in shapes.sizes(value)]
    if mask is None or len(others) > 1 or lengths != [probe.tokens for probe in shapes.probes]:
        return build("ReduceMean", value, others, keepdims=0)
    if (batch, units) != (0, 2):
        value = build("Transpose", value, perm=[batch, others[0], units])
    weights = build("Unsqueeze", build("Cast", mask, to=int(ir.DataType.FLOAT)), [1])
    count = build("Max", build("ReduceSum", weights, [2]), np.float32(1))
    return build("Squeeze", build("MatMul", build("Div", weights, count), value), [1])
