"""Attention: fused into one operator, and masked with a large finite value.

Models mask with the lowest float, or with minus infinity. CUDA's fused attention scales the sum of
mask and scores, which then overflows, and gives NaN.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import CONTRIB, Builder, constant_of, only_reader, operand, prune, take_over
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import mark_of

_BY_HEAD = [0, 2, 1, 3]  # from [batch, tokens, heads, width]
_BY_HEAD_TRANSPOSED = [0, 2, 3, 1]

# Either leaves a masked position a weight of exactly 0, and room to add a second mask.
FILL_IN_FP32, FILL_IN_FP16 = -1e9, -3e4
_MASK_INPUT = {"Softmax": 0, "MultiHeadAttention": 5}
_CARRYING = frozenset(
    "Add Cast CastLike Clip Concat Expand Gather Identity Max Min Mul Reshape Slice Squeeze Tile "
    "Transpose Trilu Unsqueeze Where".split()
)


def fuse_attention(model: ir.Model, shapes: Shapes, sampled: Collection[str]) -> int:
    """Returns how many were fused. Attention whose dropout is sampled stays written out."""
    build = Builder(model.graph)
    softmaxes = [node for node in model.graph if node.op_type == "Softmax"]
    fused = sum(_fuse(build, softmax, shapes, sampled) for softmax in softmaxes)
    prune(model)
    return fused


def _fuse(build: Builder, softmax: ir.Node, shapes: Shapes, sampled: Collection[str]) -> bool:
    layout = shapes.axes(softmax.outputs[0])
    if len(layout) != 4 or layout[0] != "batch" or softmax.attributes.get_int("axis", -1) % 4 != 3:
        return False
    weights, mix = softmax.outputs[0], only_reader(softmax.outputs[0])
    while mix is not None and (mark := mark_of(mix)) and mark.name not in sampled:
        weights, mix = mix.outputs[0], only_reader(mix.outputs[0])
    if mix is None or mix.op_type != "MatMul" or mix.inputs[0] is not weights:
        return False

    scores, bias, scale = operand(softmax, 0), None, 1.0
    if add := _made_by(scores, "Add"):
        scores, bias = operand(add, 0), operand(add, 1)
    if (scaling := _made_by(scores, "Mul")) and (
        factor := constant_of(scaling.inputs[1])
    ) is not None:
        scores, scale = operand(scaling, 0), float(factor.item()) if factor.size == 1 else 0.0
    product = _made_by(scores, "MatMul")
    if product is None or scale <= 0 or (bias is not None and len(shapes.axes(bias)) > 4):
        return False
    parts = [(operand(product, 0), _BY_HEAD), (operand(product, 1), _BY_HEAD_TRANSPOSED)]
    parts.append((operand(mix, 1), _BY_HEAD))
    if any(shapes.axes(value)[:2] != layout[:2] for value, _ in parts):
        return False  # keys and values shared between heads
    heads, width = layout[1], shapes.axes(mix.outputs[0])[3]
    if not isinstance(heads, int) or not isinstance(width, int):
        return False

    build.before = mix
    query, key, value = (_flat(build, *part) for part in parts)
    if bias is not None and not _is_full(bias, softmax.outputs[0], shapes):
        lengths = [build("Shape", each, start=1, end=2) for each in (query, key)]
        bias = build("Expand", bias, build("Concat", [1, 1], *lengths, axis=0))
    optional = () if bias is None else (None, None, bias)
    attended = build(
        "MultiHeadAttention",
        query,
        key,
        value,
        *optional,
        domain=CONTRIB,
        num_heads=heads,
        scale=scale,
    )
    merged = only_reader(mix.outputs[0])
    by_token = build("Reshape", attended, [0, 0, heads, width])
    if merged is not None and merged.op_type == "Transpose" and _order(merged) == _BY_HEAD:
        take_over(merged.outputs[0], by_token)
    else:
        take_over(mix.outputs[0], build("Transpose", by_token, perm=_BY_HEAD))
    return True


def _flat(build: Builder, value: ir.Value, order: list[int]) -> ir.Value:
    """[batch, tokens, heads * width], from a value whose axes are in `order` of those."""
    needed = [order.index(axis) for axis in range(4)]
    while transpose := _made_by(value, "Transpose"):
        value, needed = operand(transpose, 0), [_order(transpose)[axis] for axis in needed]
    if needed != sorted(needed):
        value = build("Transpose", value, perm=needed)
    return build("Reshape", value, [0, 0, -1])


def _is_full(bias: ir.Value, weights: ir.Value, shapes: Shapes) -> bool:
    """The operator broadcasts a bias over rows and heads, but not over tokens."""
    pairs = zip(shapes.sizes(bias), shapes.sizes(weights), strict=True)
    return all(len(own) == 4 and own[2:] == full[2:] for own, full in pairs)


def _order(transpose: ir.Node) -> list[int]:
    return list(transpose.attributes.get_ints("perm", (3, 2, 1, 0)))


def _made_by(value: ir.Value, op_type: str) -> ir.Node | None:
    node = value.producer()
    return node if node is not None and node.op_type == op_type else None


def limit_mask_fills(model: ir.Model, lowest: float = FILL_IN_FP32) -> None:
    """Raises to `lowest` the constants that reach a softmax without passing through a layer."""
    build = Builder(model.graph)
    waiting = [
        (node, position)
        for node in model.graph
        if (position := _MASK_INPUT.get(node.op_type, len(node.inputs))) < len(node.inputs)
    ]
    visited: set[ir.Node] = set()
    while waiting:
        user, position = waiting.pop()
        value = user.inputs[position]
        if (constant := constant_of(value)) is not None:
            if constant.dtype.kind == "f" and (constant < lowest).any():
                limited = np.maximum(constant, constant.dtype.type(lowest))
                user.replace_input_with(position, build.constant(limited))
        elif value is not None and (node := value.producer()) and node not in visited:
            visited.add(node)
            if node.op_type in _CARRYING:
                waiting += [(node, each) for each in range(len(node.inputs))]
            elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
                fill = node.attributes["value"].as_tensor().numpy()
                if fill.dtype.kind == "f" and fill.item() < lowest:
                    limited = np.full_like(fill, lowest)
                    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(limited))
    prune(model)
