"""Bringing a graph that was saved in 16 bits to fp32, which every other pass expects."""

import numpy as np
import onnx_ir as ir

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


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
