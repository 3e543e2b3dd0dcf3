"""int8 weights, with activations scaled token by token.

ONNX Runtime's dynamic quantisation takes one scale for a whole batch, so a row's result depends
on its neighbours and its padding. A scale per token depends on that token alone.
"""

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import CONTRIB, Builder, constant_of, operand, prune, take_over
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.structure import weighted_layers

# x86 without VNNI adds pairs of products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
PRODUCT_LEVELS = 64
_STORED_LEVELS = 127  # for weights that are only stored as int8, and multiplied as floats
_SMALLEST_WEIGHT = 1024  # below this, quantising the input costs more than it saves


def quantise(model: ir.Model, shapes: Shapes) -> int:
    """Returns how many weights became int8. The last layer stays in fp32."""
    graph = model.graph
    build = Builder(graph)
    layers = weighted_layers(graph)[:-1]
    quantised_inputs: dict[ir.Value, tuple[ir.Value, ir.Value]] = {}
    count = 0
    for node in list(graph):
        is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
        if not is_lookup and node not in layers:
            continue
        weight = constant_of(node.inputs[0 if is_lookup else 1])
        if weight is None or weight.dtype != np.float32 or weight.size < _SMALLEST_WEIGHT:
            continue
        build.before = node
        if is_lookup and weight.ndim == 2:
            take_over(node.outputs[0], _lookup(build, weight, operand(node, 1)))
        elif node.op_type == "Conv":  # ONNX Runtime's integer convolution is slower than float
            levels, scales = _per_channel(weight, 0, _STORED_LEVELS)
            floats = build("Cast", levels, to=int(ir.DataType.FLOAT))
            node.replace_input_with(1, build("Mul", floats, scales))
        elif weight.ndim == 2 and _is_plain_product(node):
            source = operand(node, 0)
            if source not in quantised_inputs:
                quantised_inputs[source] = _per_token(build, source)
            take_over(node.outputs[0], _product(build, node, weight, *quantised_inputs[source]))
        else:
            continue
        count += 1
    prune(model)
    return count


def _is_plain_product(node: ir.Node) -> bool:
    get = node.attributes
    factors = (get.get_float("alpha", 1.0), get.get_float("beta", 1.0))
    return factors == (1.0, 1.0) and not get.get_int("transA", 0)


def _per_channel(weight: Array, axis: int, levels: int) -> tuple[Array, Array]:
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scales = np.abs(weight).max(axis=others, keepdims=True) / np.float32(levels)
    scales[scales == 0] = 1
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def _lookup(build: Builder, table: Array, ids: ir.Value) -> ir.Value:
    levels, scales = _per_channel(table, 0, _STORED_LEVELS)
    rows = build("Cast", build("Gather", levels, ids), to=int(ir.DataType.FLOAT))
    return build("Mul", rows, build("Gather", scales, ids))


def _per_token(build: Builder, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each token over its largest magnitude, as uint8; and that magnitude."""
    largest = build("Max", build("ReduceMax", build("Abs", value), [-1]), np.float32(1e-20))
    unit = build("Div", value, largest)
    return build("QuantizeLinear", unit, np.float32(1 / 127), np.uint8(128)), largest


def _product(
    build: Builder, layer: ir.Node, weight: Array, tokens: ir.Value, largest: ir.Value
) -> ir.Value:
    matrix = weight.T if layer.attributes.get_int("transB", 0) else weight
    levels, scales = _per_channel(matrix, 1, PRODUCT_LEVELS)
    arguments = (tokens, levels, np.float32(1 / 127), scales.ravel(), np.uint8(128))
    result = build("Mul", build("MatMulIntegerToFloat", *arguments, domain=CONTRIB), largest)
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    return result if bias is None else build("Add", result, bias)
