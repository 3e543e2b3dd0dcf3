"""Removing reshapes that end where they began, which tracing and fusing both leave behind."""

import onnx_ir as ir

from edgeuq.graph.edit import operand, prune
from edgeuq.graph.shapes import Shapes


def drop_idle_reshapes(model: ir.Model, shapes: Shapes) -> None:
    for reshape in [node for node in model.graph if node.op_type == "Reshape"]:
        result = source = reshape.outputs[0]
        while (step := source.producer()) is not None and step.op_type == "Reshape":
            source = operand(step, 0)
            is_idle = source in shapes and shapes.sizes(source) == shapes.sizes(result)
            if is_idle and not result.is_graph_output():
                result.replace_all_uses_with(source)
                break
    prune(model)
