"""ONNX Runtime's integer operators, written as the patterns that OpenVINO fuses into its own.

A bundle keeps the form that is fastest in ONNX Runtime, and is translated as OpenVINO reads it.
The levels, weights and scales are the same in both.
"""

from typing import Any

import numpy as np
from openvino import Type
from openvino import opset13 as ops
from openvino.frontend.onnx import ConversionExtension

Context = Any  # a node of the ONNX graph, with its inputs already translated
Value = Any

_HIDDEN = np.float32(-1e4)  # what QAttention adds to the score of a key that is masked


def extensions() -> list[Any]:
    contributed = {"MatMulIntegerToFloat": _product, "QAttention": _attention, "QLinearAdd": _sum}
    return [
        ConversionExtension("QLinearConv", _convolution),
        *(ConversionExtension(name, "com.microsoft", how) for name, how in contributed.items()),
    ]


def _product(node: Context) -> list[Value]:
    levels, weights, step, scales, zero, weight_zero, bias = _inputs(node, 7)
    matrix = _weights(_array(weights).T, _array(scales), _array(weight_zero))
    result = ops.matmul(_restored(levels, step, zero), matrix, False, True)
    return [(result if bias is None else ops.add(result, bias)).output(0)]


def _attention(node: Context) -> list[Value]:
    levels, weights, bias, step, scales, visible, zero = _inputs(node, 7)
    heads, source = node.get_attribute("num_heads"), _restored(levels, step, zero)
    parts = []
    for own in zip(*(np.split(_array(e).T, 3) for e in (weights, scales, bias)), strict=True):
        product = ops.add(ops.matmul(source, _weights(*own[:2]), False, True), own[2])
        by_head = ops.reshape(product, [0, 0, heads, len(own[2]) // heads], True)
        parts.append(ops.transpose(by_head, [0, 2, 1, 3]))
    scale = node.get_attribute("scale", 0.0) or (len(own[2]) // heads) ** -0.5
    scores = ops.multiply(ops.matmul(parts[0], parts[1], False, True), np.float32(scale))
    if visible is not None:
        hidden = ops.select(ops.equal(visible, np.int32(0)), _HIDDEN, np.float32(0))
        scores = ops.add(
            scores, ops.unsqueeze(hidden, [1, 2][: 4 - len(visible.get_partial_shape())])
        )
    mixed = ops.matmul(ops.softmax(scores, 3), parts[2], False, False)
    return [ops.reshape(ops.transpose(mixed, [0, 2, 1, 3]), [0, 0, len(own[2])], True).output(0)]


def _convolution(node: Context) -> list[Value]:
    levels, step, zero, weights, scales, weight_zero, new_step, new_zero, bias = _inputs(node, 9)
    outputs, _, *window = (filters := _array(weights)).shape
    rank, groups = len(window), node.get_attribute("group", 1)
    pads = node.get_attribute("pads", [0] * 2 * rank)
    layout = (
        *(node.get_attribute("strides", [1] * rank), pads[:rank], pads[rank:]),
        node.get_attribute("dilations", [1] * rank),
        node.get_attribute("auto_pad", "NOTSET").replace("NOTSET", "EXPLICIT"),
    )
    source, kernel = (
        _restored(levels, step, zero),
        _weights(filters, _array(scales), _array(weight_zero)),
    )
    if groups == 1:
        result = ops.convolution(source, kernel, *layout)
    else:
        grouped = ops.reshape(kernel, [groups, outputs // groups, *filters.shape[1:]], False)
        result = ops.group_convolution(source, grouped, *layout)
    if bias is not None:
        shift = (_array(bias) * (_array(step) * _array(scales))).astype(np.float32)
        result = ops.add(result, shift.reshape(1, -1, *[1] * rank))
    return [_levels(result, new_step, new_zero)]


def _sum(node: Context) -> list[Value]:
    given = _inputs(node, 8)
    return [_levels(ops.add(_restored(*given[:3]), _restored(*given[3:6])), *given[6:])]


def _levels(value: Value, step: Value, zero: Value) -> Value:
    kind = zero.get_element_type()
    ends = np.iinfo(kind.to_dtype())
    low, high = (
        np.float32((end - int(_array(zero).item())) * _array(step).item())
        for end in (ends.min, ends.max)
    )
    rounded = ops.fake_quantize(value, low, high, np.float32(ends.min), np.float32(ends.max), 256)
    return ops.convert(rounded, kind).output(0)


def _restored(levels: Value, step: Value, zero: Value | None) -> Value:
    values = ops.convert(levels, Type.f32)
    if zero is not None and _array(zero).any():
        values = ops.subtract(values, ops.convert(zero, Type.f32))
    return ops.multiply(values, step)


def _weights(levels: Any, scales: Any, zero: Any = None) -> Value:
    """`levels` has the outputs first."""
    by_output = (-1, *[1] * (levels.ndim - 1))
    values = ops.convert(ops.constant(np.ascontiguousarray(levels)), Type.f32)
    if zero is not None and zero.any():
        values = ops.subtract(values, zero.astype(np.float32).reshape(by_output))
    return ops.multiply(values, scales.reshape(by_output))


def _inputs(node: Context, count: int) -> list[Value]:
    """None for each that is left out."""
    given = [node.get_input(at) for at in range(node.get_input_size())]
    present = [None if each.get_node().get_type_name() == "NullNode" else each for each in given]
    return present + [None] * (count - len(present))


def _array(constant: Value | None) -> Any:
    return None if constant is None else constant.get_node().get_data()
