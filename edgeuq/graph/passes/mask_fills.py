"""Masking attention with a large finite value.

Models mask with the lowest float, or with minus infinity. CUDA's fused attention scales the sum of
mask and scores, which then overflows, and gives NaN.
"""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, prune

# Either leaves a masked position a weight of exactly 0, and room to add a second mask.
FILL_IN_FP32, FILL_IN_FP16 = -1e9, -3e4
_MASK_INPUT = {"Softmax": 0, "MultiHeadAttention": 5}
_CARRYING = frozenset(
    "Add Cast CastLike Clip Concat Expand Gather Identity Max Min Mul Reshape Slice Squeeze Tile "
    "Transpose Trilu Unsqueeze Where".split()
)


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
