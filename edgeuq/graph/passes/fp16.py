"""fp16 for GPUs. Inputs, outputs, the last layer and anything that sums squares stay fp32."""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, downstream, name_of, prune
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.structure import EXACT, weighted_layers

# LayerNormalization and Softmax accumulate in fp32 whatever they are given.
_SAFE_IN_HALF = frozenset(
    "Add AveragePool BatchNormalization Concat Conv Div Erf Flatten Gather Gelu Gemm "
    "GlobalAveragePool Identity LayerNormalization MatMul MaxPool Mul MultiHeadAttention "
    "Relu Reshape Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)
# Masks fill with the lowest float32. As -inf, a row that is all padding would give NaN.
_LOWEST_FILL = np.float32(-3e4)
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16


def to_half(model: ir.Model, shapes: Shapes) -> int:
    """Returns how many layers now compute in fp16."""
    graph = model.graph
    layers = weighted_layers(graph)
    from_rows = downstream(graph, graph.inputs)
    stays_full = downstream(graph, [value for node in layers[-1:] for value in node.outputs])
    stays_full |= _statistics(graph)
    build = Builder(graph)
    halved: set[ir.Value] = set()
    converted: dict[ir.Value, ir.Value] = {}

    for node in list(graph):
        output = node.outputs[0]
        in_half = (
            node.op_type in _SAFE_IN_HALF
            and output in from_rows
            and output not in stays_full
            and EXACT not in node.metadata_props
            and not output.is_graph_output()
            and shapes.dtype(output) == _FLOAT
        )
        build.before = node
        for position, value in enumerate(node.inputs):
            if value is None or not value.name or shapes.dtype(value) != _FLOAT:
                continue
            fill = constant_of(value)
            if fill is not None and fill.size == 1 and fill.item() < -1e30:
                fill = np.maximum(fill, _LOWEST_FILL).astype(np.float16 if in_half else np.float32)
                node.replace_input_with(position, build.constant(fill))
            elif (value in halved) != in_half:
                if value not in converted:
                    converted[value] = _convert(build, value, _HALF if in_half else _FLOAT)
                node.replace_input_with(position, converted[value])
        if in_half:
            halved.update(v for v in node.outputs if name_of(v) and shapes.dtype(v) == _FLOAT)
    for value in halved:
        value.dtype = _HALF
    prune(model)
    return sum(layer.outputs[0] in halved for layer in layers)


def _convert(build: Builder, value: ir.Value, dtype: ir.DataType) -> ir.Value:
    weight = constant_of(value)
    if weight is None:
        return build("Cast", value, to=int(dtype))
    limit = np.finfo(np.float16).max
    return build.constant(weight.clip(-limit, limit).astype(np.float16))


def _statistics(graph: ir.Graph) -> set[ir.Value]:
    """The variance of a normalisation that is written out by hand, which overflows fp16."""
    values: set[ir.Value] = set()
    for node in graph:
        squares = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        feeds_root = any(user.op_type == "Sqrt" for user in node.outputs[0].consumers())
        if squares or feeds_root:
            values.update(node.outputs)
    return values
