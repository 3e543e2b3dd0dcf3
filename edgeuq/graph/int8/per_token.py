"""int8 weights, with activations scaled token by token.

ONNX Runtime's dynamic quantisation takes one scale for a whole batch, so a row's result depends
on its neighbours and its padding. A scale per token depends on that token alone.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import CONTRIB, Builder, constant_of, name_of, operand, prune, take_over
from edgeuq.graph.int8.layers import (
    PRODUCT_LEVELS,
    SMALLEST_WEIGHT,
    STORED_LEVELS,
    is_plain_product,
    per_channel,
)
from edgeuq.graph.passes.peepholes import is_gelu
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.structure import weighted_layers

_GELU_DIP, _GELU_ZERO = 0.17, 16  # how far GELU falls below 0, and the levels kept for that
_TINY = 1e-20  # stands in for the magnitude of a token that is all zeros


@dataclass(frozen=True)
class _Tokens:
    """A value as `(levels - zero_point) * step * largest * factors`."""

    levels: ir.Value
    step: np.float32
    zero_point: np.uint8
    largest: ir.Value  # one a token
    factors: Array  # one a unit


def quantise(model: ir.Model, shapes: Shapes) -> int:
    """Returns how many weights became int8. The last layer stays in fp32."""
    graph = model.graph
    build = Builder(graph)
    layers = weighted_layers(graph)[:-1]
    quantised_inputs: dict[ir.Value, _Tokens] = {}
    count = 0
    for node in list(graph):
        is_lookup = node.op_type == "Gather" and node.attributes.get_int("axis", 0) == 0
        if not is_lookup and node not in layers:
            continue
        weight = constant_of(node.inputs[0 if is_lookup else 1])
        if weight is None or weight.dtype != np.float32 or weight.size < SMALLEST_WEIGHT:
            continue
        build.before = node
        if is_lookup and weight.ndim == 2:
            take_over(node.outputs[0], _lookup(build, weight, operand(node, 1)))
        elif node.op_type == "Conv":  # which has no fast integer form without fixed scales
            levels, scales = per_channel(weight, 0, STORED_LEVELS)
            floats = build("Cast", levels, to=int(ir.DataType.FLOAT))
            node.replace_input_with(1, build("Mul", floats, scales))
        elif weight.ndim == 2 and is_plain_product(node):
            source = operand(node, 0)
            if source not in quantised_inputs:
                quantised_inputs[source] = _per_token(build, source, shapes)
            take_over(node.outputs[0], _product(build, node, weight, quantised_inputs[source]))
        else:
            continue
        count += 1
    prune(model)
    return count


def _lookup(build: Builder, table: Array, ids: ir.Value) -> ir.Value:
    levels, scales = per_channel(table, 0, STORED_LEVELS)
    rows = build("Cast", build("Gather", levels, ids), to=int(ir.DataType.FLOAT))
    return build("Mul", rows, build("Gather", scales, ids))


def _per_token(build: Builder, value: ir.Value, shapes: Shapes) -> _Tokens:
    """Each token over its largest magnitude, as uint8."""
    source = value.producer()
    if is_gelu(value) or (source is not None and source.op_type == "Relu"):
        # Hardly anything lies below 0, so nearly all of the levels go to what lies above.
        zero = _GELU_ZERO if is_gelu(value) else 0
        steps, factors, magnitudes = 255 - zero, np.ones(1, np.float32), value
        least = _GELU_DIP * steps / zero if zero else _TINY
    else:
        # A few units are far larger than the rest in every token, and would take all the levels.
        # Half of that excess moves into the weights (SmoothQuant, Xiao et al. 2023).
        peaks = np.nan_to_num(shapes.peaks[name_of(value)], nan=0, posinf=0)
        factors = np.sqrt(np.maximum(peaks / (np.median(peaks) or np.inf), 1)).astype(np.float32)
        value = build("Mul", value, 1 / factors)
        zero, steps, least, magnitudes = 128, 127, _TINY, build("Abs", value)
    largest = build("Max", build("ReduceMax", magnitudes, [-1]), np.float32(least))
    step, zero_point = np.float32(1 / steps), np.uint8(zero)
    levels = build("QuantizeLinear", build("Div", value, largest), step, zero_point)
    return _Tokens(levels, step, zero_point, largest, factors)


def _product(build: Builder, layer: ir.Node, weight: Array, tokens: _Tokens) -> ir.Value:
    matrix = weight.T if layer.attributes.get_int("transB", 0) else weight
    levels, scales = per_channel(matrix * tokens.factors[:, None], 1, PRODUCT_LEVELS)
    arguments = (tokens.levels, levels, tokens.step, scales.ravel(), tokens.zero_point)
    result = build("Mul", build("MatMulIntegerToFloat", *arguments, domain=CONTRIB), tokens.largest)
    bias = layer.inputs[2] if len(layer.inputs) > 2 else None
    return result if bias is None else build("Add", result, bias)
