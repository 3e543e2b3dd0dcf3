"""TorchScript archives, scripted or traced."""

from collections.abc import Iterator
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.inference_mode import INFERENCE_ARGUMENTS, batch_statistics_error
from edgeuq.export.sources.interpreter import eager_module
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.source import Source


def load_torchscript(archive: bytes, name: str) -> Source:
    with explained(f"Cannot read the TorchScript in {name}", "Export its state_dict instead."):
        script, functions = _read(archive)
    if not script._c._has_method("forward"):
        raise EdgeuqError(f"{name} has no forward method. Script or trace the whole model.")
    for function in functions.values():
        _set_for_inference(function.graph, name)
    return Source(
        description=name,
        form="torchscript",
        module=eager_module(script, functions),
        original=script,
    )


def _read(archive: bytes) -> tuple[Any, dict[str, Any]]:
    """torch.jit.load, but keeping the functions that the module calls, by qualified name."""
    internals: Any = torch  # the stubs of these private functions are out of date
    unit = internals._C.CompilationUnit()
    loaded = internals._C.import_ir_module_from_buffer(
        unit, archive, torch.device("cpu"), {}, False
    )
    script = internals.jit._recursive.wrap_cpp_module(loaded).float().eval()
    return script, {function.qualified_name: function for function in unit.get_functions()}


def _set_for_inference(graph: Any, name: str) -> None:
    """Tracing records the mode and the device as constants, which `eval` and `cpu` leave alone."""
    for node in list(_nodes(graph)):
        if node.kind() == "prim::Constant" and str(node.output().type()) == "Device":
            node.s_("value", "cpu")
        if not node.kind().startswith("aten::") or node.schema() == "(no schema)":
            continue
        for index, argument in enumerate(torch._C.parse_schema(node.schema()).arguments):
            if argument.name in INFERENCE_ARGUMENTS:
                with graph.insert_point_guard(node):
                    constant = graph.insertConstant(INFERENCE_ARGUMENTS[argument.name])
                node.replaceInput(index, constant)
            is_batch_norm_mode = "batch_norm" in node.kind() and argument.name == "training"
            if is_batch_norm_mode and node.inputsAt(index).toIValue():
                raise batch_statistics_error(name)


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
