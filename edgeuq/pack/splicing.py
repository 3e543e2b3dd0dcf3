"""Moving the nodes of a stored graph into another graph."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.graph.edit import name_of

_SHARED_SIZES = ("batch", "tokens")


def splice(model: ir.Model, path: Path, inputs: Mapping[str, ir.Value]) -> dict[str, ir.Value]:
    """Append the graph at `path`, fed by `inputs`. Returns its outputs, by their stored names."""
    part = ir.load(path)
    passes.InlinePass()(part)
    graph, prefix = part.graph, f"{path.stem}/"
    output_names = [name_of(value) for value in graph.outputs]
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[name_of(value)], replace_graph_outputs=True)
    outputs = dict(zip(output_names, graph.outputs, strict=True))
    graph.inputs.clear()
    graph.outputs.clear()
    _rename(graph, prefix)

    for weight in list(graph.initializers.values()):
        del graph.initializers[name_of(weight)]
        model.graph.register_initializer(weight)
    nodes = list(graph)
    graph.remove(nodes)
    model.graph.extend(nodes)
    for domain, version in graph.opset_imports.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, 0))
    model.ir_version = max(model.ir_version, part.ir_version)
    return outputs


def _rename(graph: ir.Graph, prefix: str) -> None:
    """Free sizes too: ONNX Runtime takes sizes of one name to be equal, and shares their memory."""
    nodes = list(graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    for each in (graph, *graph.subgraphs()):
        values += [*each.inputs, *each.initializers.values()]
    for node in nodes:
        node.name = prefix + node.name if node.name else None
    for value in dict.fromkeys(values):
        if value.name:
            value.name = prefix + value.name
        if value.shape is not None:
            value.shape = ir.Shape([_renamed_size(size, prefix) for size in value.shape])


def _renamed_size(size: int | ir.SymbolicDim, prefix: str) -> int | str | None:
    if isinstance(size, int):
        return size
    if size.value is None or size.value in _SHARED_SIZES:
        return size.value
    return prefix + size.value
