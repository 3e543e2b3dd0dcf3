"""fp16 for GPUs. Inputs, outputs, the last layer and anything that sums squares stay fp32."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, downstream, name_of, operand, operands, prune
from edgeuq.graph.passes.attention import FILL_IN_FP16, limit_mask_fills
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.structure import EXACT, weighted_layers

# LayerNormalization and Softmax accumulate in fp32 whatever they are given.
_SAFE_IN_HALF = frozenset(
    "Add AveragePool BatchNormalization Concat Conv Div Erf Flatten Gather Gelu Gemm "
    "GlobalAveragePool Identity LayerNormalization MatMul MaxPool Mul MultiHeadAttention "
    "Relu Reshape Sigmoid Slice Softmax Split Squeeze Sub Tanh Transpose Unsqueeze".split()
)
# Fills outside attention too, as before a pool: as -inf, a row of padding would give NaN.
_LOWEST_FILL = np.float32(FILL_IN_FP16)
_LARGEST_ENTERING = 2.0**14  # a quarter of fp16's range, which leaves the next layer some room
_FLOAT, _HALF = ir.DataType.FLOAT, ir.DataType.FLOAT16

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def to_half(model: ir.Model, shapes: Shapes, *, unbounded: bool = False) -> int:
    """Returns how many layers now compute in fp16. `unbounded` inputs may be of any size."""
    limit_mask_fills(model, FILL_IN_FP16)
    graph = model.graph
    layers = weighted_layers(graph)
    from_rows = downstream(graph, graph.inputs)
    stays_full = downstream(graph, [value for node in layers[-1:] for value in node.outputs])
    raw = _raw_values(graph, layers, shapes) if unbounded else set()
    stays_full |= _statistics(graph) | raw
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
    _refuse_overflow(build, [value for value in converted if value in raw], shapes)
    for value in halved:
        value.dtype = _HALF
    prune(model)
    return sum(layer.outputs[0] in halved for layer in layers)


def _raw_values(graph: ir.Graph, layers: Sequence[ir.Node], shapes: Shapes) -> set[ir.Value]:
    """The inputs, and all up to the second layer: a model scales its columns there, if anywhere.

    A later layer is taken in too if the probes, which hold the example's rows, reach it large.
    """
    raw = set(graph.inputs)
    past_a_layer = downstream(graph, [layer.outputs[0] for layer in layers])
    for node in graph:
        if node.op_type in ("Shape", "Size") or raw.isdisjoint(operands(node)):
            continue
        if node.op_type == "Gather" and operand(node, 0) not in raw:  # an embedding is bounded
            continue
        if node in layers and operand(node, 0) in past_a_layer:
            peak = np.max(shapes.peaks.get(name_of(operand(node, 0)), 0))
            if peak < _LARGEST_ENTERING / 16:
                continue
        raw.update(node.outputs)
    return raw


def _refuse_overflow(build: Builder, entering: Sequence[ir.Value], shapes: Shapes) -> None:
    """A row too large for fp16 gets outputs of NaN, which scoring refuses.

    Left to itself it would become infinite, and a later ReLU or tanh could hide that.
    """
    build.before = None
    marks = []
    for value in entering:
        if (batch := shapes.batch_axis(value)) is not None:
            others = [axis for axis in range(len(shapes.axes(value))) if axis != batch]
            rows = build("Flatten", build("Transpose", value, perm=[batch, *others]))
            peak = build("ReduceMax", build("Abs", rows), [1])
            fits = build("Less", peak, np.float32(_LARGEST_ENTERING))
            marks.append(build("Where", fits, np.float32(0), np.float32(np.nan)))
    if marks:
        mark = build("Sum", *marks)
        for position, value in enumerate(build.graph.outputs):
            marked = build("Add", value, mark)
            value.name, marked.name = marked.name, value.name
            build.graph.outputs[position] = marked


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


def to_full_precision(model: ir.Model) -> bool:
    """Returns whether anything was in 16 bits."""
    changed = False
    for graph in model.graphs():
        results = [value for node in graph for value in node.outputs]
        for value in (*graph.inputs, *graph.initializers.values(), *results):
            if value.const_value is not None and value.const_value.dtype in _HALVES:
                value.const_value, changed = _widened(value.const_value), True
            if value.dtype in _HALVES:
                value.type, changed = ir.TensorType(ir.DataType.FLOAT), True
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in _HALVES:
                    node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
                elif name in ("to", "dtype") and attribute.value in _HALVES:
                    node.attributes[name] = ir.AttrInt64(name, int(ir.DataType.FLOAT))
                    changed = True
    return changed


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32), name=tensor.name)
