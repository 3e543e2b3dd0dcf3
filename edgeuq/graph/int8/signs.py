"""Zero points that an ARM processor may turn signed as it loads a graph of convolutions."""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, name_of
from edgeuq.runtime.devices.onnx_runner import SIGNABLE

_ZERO_POINTS = {
    "DequantizeLinear": (2,),
    "MatMulIntegerToFloat": (4,),
    "QLinearAdd": (2, 5, 7),
    "QLinearConv": (2, 7),
    "QuantizeLinear": (2,),
}
_TYPELESS = ("Gather", "MaxPool")


def settle_signs(graph: ir.Graph) -> None:
    """Marks all zero points or none, just before the graph is written.

    None, if levels leave the graph or meet an operator that has no signed form.
    """
    zeros = [(node, at) for node in graph for at in _ZERO_POINTS.get(node.op_type, ())]
    if not zeros:
        return
    levels = _levels(graph)
    is_signable = (
        any(node.op_type == "QLinearConv" for node in graph)
        and all(_is_unsigned(node, at) for node, at in zeros)
        and all(node.inputs[0] in levels for node, _ in zeros if node.op_type != "QuantizeLinear")
        and all(node.inputs[3] in levels for node, _ in zeros if node.op_type == "QLinearAdd")
        and not any(value.is_graph_output() for value in levels)
        and all(n.op_type in (*_ZERO_POINTS, *_TYPELESS) for v in levels for n in v.consumers())
    )
    build = Builder(graph)
    for node, at in zeros:
        old = node.inputs[at] if at < len(node.inputs) else None
        if old is not None and name_of(old).startswith(SIGNABLE) != is_signable:
            new = build.constant(constant_of(old), SIGNABLE if is_signable else "constant")
            node.replace_input_with(at, new)
            if not old.uses():
                graph.initializers.pop(name_of(old), None)
    for value in levels if is_signable else ():
        value.type = value.shape = None  # which would contradict the signed one


def _is_unsigned(node: ir.Node, position: int) -> bool:
    zero = constant_of(node.inputs[position]) if position < len(node.inputs) else None
    return zero is not None and zero.dtype == np.uint8 and zero.size == 1


def _levels(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph:
        is_passed_on = node.op_type in _TYPELESS and node.inputs[0] in found
        if is_passed_on or node.op_type in ("QuantizeLinear", "QLinearConv", "QLinearAdd"):
            found.add(node.outputs[0])
    return found
