"""A layer that can multiply integers, seen as one matrix, and the rounding of its weights."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import constant_of, only_reader, operand

SMALLEST_WEIGHT = 1024  # below this, quantising the input costs more than it saves

# x86 without VNNI adds pairs of products in 16 bits: 2 * 255 * 64 fits, and 2 * 255 * 65 does not.
PRODUCT_LEVELS = 64
STORED_LEVELS = 127  # for weights that are only stored as int8, and multiplied as floats
_BLOCK = 64


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    weight: Array  # [outputs, channels of a group, *window]; a product has no window
    bias: Array
    result: ir.Value  # with the bias, which may be a node of its own

    @property
    def source(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def is_convolution(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def groups(self) -> int:
        return self.node.attributes.get_int("group", 1)

    def for_each_weight(self, of_channels: Array) -> Array:
        """One number for each of the source's channels, laid out to multiply `weight`."""
        outputs, channels, *window = self.weight.shape
        by_output = np.repeat(of_channels.reshape(-1, channels), outputs // self.groups, axis=0)
        return by_output.reshape(outputs, channels, *[1] * len(window))

    def windows(self, values: Array, count: int, rng: np.random.Generator) -> Array:
        """[count, channels, *window]: what the convolution sees of `values` at random places."""
        window = self.weight.shape[2:]
        rank, get = len(window), self.node.attributes.get_ints
        pads, gaps = get("pads", [0] * 2 * rank), get("dilations", [1] * rank)
        spans = [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]
        margins = [
            (before, max(after, span - size - before))  # `auto_pad` names no pads
            for before, after, span, size in zip(
                pads[:rank], pads[rank:], spans, values.shape[2:], strict=True
            )
        ]
        padded = np.pad(values, [(0, 0), (0, 0), *margins])
        seen = np.lib.stride_tricks.sliding_window_view(padded, spans, range(2, 2 + rank))  # type: ignore[call-overload]
        seen = np.moveaxis(seen[(..., *(slice(None, None, gap) for gap in gaps))], 1, 1 + rank)
        places = seen.shape[: 1 + rank]
        chosen: Array = seen[np.unravel_index(rng.permutation(math.prod(places))[:count], places)]
        return chosen


def as_layer(node: ir.Node) -> Layer | None:
    """None unless the node is a convolution or a plain product, with constants in fp32."""
    weight = constant_of(node.inputs[1])
    given = node.inputs[2] if len(node.inputs) > 2 else None
    if weight is None or weight.dtype != np.float32:
        return None
    if node.op_type != "Conv":
        if weight.ndim != 2 or weight.size < SMALLEST_WEIGHT or not is_plain_product(node):
            return None
        weight = weight if node.attributes.get_int("transB", 0) else weight.T
    result = node.outputs[0]
    if node.op_type == "MatMul" and (add := only_reader(result)) and add.op_type == "Add":
        other = add.inputs[add.inputs[0] is result]
        if (added := constant_of(other)) is not None and added.shape == weight.shape[:1]:
            given, result = other, add.outputs[0]
    bias = np.zeros(len(weight), np.float32) if given is None else constant_of(given)
    if bias is None or bias.shape != weight.shape[:1]:
        return None
    return Layer(node, weight, bias, result)


def is_plain_product(node: ir.Node) -> bool:
    get = node.attributes
    factors = (get.get_float("alpha", 1.0), get.get_float("beta", 1.0))
    is_product = node.op_type in ("MatMul", "Gemm")
    return is_product and factors == (1.0, 1.0) and not get.get_int("transA", 0)


def per_channel(weight: Array, axis: int, levels: int) -> tuple[Array, Array]:
    """The nearest levels, and the scales along `axis`."""
    others = tuple(each for each in range(weight.ndim) if each != axis)
    scales = np.abs(weight).max(axis=others, keepdims=True) / np.float32(levels)
    scales[scales == 0] = 1
    return np.rint(weight / scales).astype(np.int8, order="C"), scales


def compensated(matrix: Array, inputs: Array) -> Array:
    """Rounds `matrix` [units, outputs], which is in levels, so that `inputs @ matrix` moves least.

    Units go in turn, and those that follow make up for each one's rounding as far as they vary
    with it (GPTQ, Frantar et al. 2023). The mean error is left to the bias.
    """
    samples, units = inputs.shape
    centred = inputs - inputs.mean(axis=0)
    order = np.argsort(-centred.var(axis=0), kind="stable")
    centred = centred[:, order[::-1]]
    spread = (centred.T @ centred / samples).astype(np.float64)
    # With few samples a unit, much of their correlation is chance. Inputs are in levels, so 1/12
    # is the variance of their own rounding.
    spread[np.diag_indices(units)] *= 1.01 + units / samples
    spread[np.diag_indices(units)] += 1 / 12
    root = np.linalg.cholesky(spread)
    feedback = np.ascontiguousarray((root / root.diagonal())[::-1, ::-1].T, np.float32)

    wanted = matrix[order]
    errors = np.zeros_like(wanted)
    levels = np.empty(matrix.shape, np.int8)
    for start in range(0, units, _BLOCK):
        block = slice(start, start + _BLOCK)
        targets = wanted[block] + feedback[block, :start] @ errors[:start]
        for unit, target in enumerate(targets, start):
            target += feedback[unit, start:unit] @ errors[start:unit]
            rounded = np.rint(target).clip(-PRODUCT_LEVELS, PRODUCT_LEVELS)
            levels[order[unit]], errors[unit] = rounded, wanted[unit] - rounded
    return levels
