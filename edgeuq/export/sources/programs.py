"""Programs saved by torch.export.save, made ready to be traced again at any batch size."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive import PT2ArchiveReader, constants
from torch.export.pt2_archive._package import load_pt2
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.inference_mode import INFERENCE_ARGUMENTS, batch_statistics_error
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.pickles import TRUST_REMEDY, named_objects
from edgeuq.export.sources.source import Source
from edgeuq.export.sources.weights import listed

_GUARDS = ("aten::_assert_", "aten::sym_constrain_range")


def load_program(path: Path, *, trust_pickle: bool) -> Source:
    with explained(f"Cannot read the program in {path}", "Export its state_dict instead."):
        if not trust_pickle:
            _refuse_code(path)
        program = move_to_device_pass(_read(path), "cpu")
    module = _plain_module(program)
    _set_for_inference(module, str(path))
    example = tuple(
        value.detach().cpu().float() if value.is_floating_point() else value.cpu()
        for value in pytree.tree_leaves(program.example_inputs)
        if isinstance(value, torch.Tensor)
    )
    if _free_batch_size(module) and example:
        _check_batch_size_is_free(module, example, path)
    return Source(description=path.name, form="pt2", module=module, example=example or None)


def _read(path: Path) -> torch.export.ExportedProgram:
    with PT2ArchiveReader(str(path)) as archive:
        if b"transformers.modeling_outputs" in archive.read_bytes("models/model.json"):
            # Importing it registers the output classes that the program names.
            import transformers.modeling_outputs  # noqa: F401
    return load_pt2(str(path)).exported_programs["model"]


def _refuse_code(path: Path) -> None:
    """torch unpickles some entries without restriction, and loads compiled ones."""
    with PT2ArchiveReader(str(path)) as archive:
        for entry in archive.get_file_names():
            if code := _code_in(archive, entry):
                raise EdgeuqError(f"Opening {path} would run {code}. {TRUST_REMEDY}")


def _code_in(archive: PT2ArchiveReader, entry: str) -> str | None:
    if entry.startswith(constants.AOTINDUCTOR_DIR):
        return f"the compiled code in {entry}"
    if entry.endswith(("_weights_config.json", "_constants_config.json")):
        pickled = [
            name
            for name, payload in json.loads(archive.read_bytes(entry))["config"].items()
            if payload["use_pickle"] or not payload["path_name"].startswith(("weight_", "tensor_"))
        ]
        return f"the pickles of {listed(pickled)}" if pickled else None
    if entry.endswith(".pt") and (contents := archive.read_bytes(entry)):
        if names := named_objects(io.BytesIO(contents)):
            return listed(names)
        # Where this fails, torch would try again without the restriction.
        torch.load(io.BytesIO(contents), weights_only=True)
    return None


def _plain_module(program: torch.export.ExportedProgram) -> GraphModule:
    """The program without its input checks, taking its tensors as positional arguments."""
    unlifted = program.module(check_guards=False)
    graph = torch.fx.Graph()
    outputs = graph.graph_copy(unlifted.graph, {})
    result = pytree.tree_unflatten(pytree.tree_leaves(outputs), program.call_spec.out_spec)
    graph.output(dict(result) if isinstance(result, Mapping) else result)
    for node in reversed(graph.nodes):
        is_constant = node.op == "placeholder" and not torch.is_tensor(node.meta.get("val"))
        if (is_constant and not node.users) or _operator_name(node).startswith(_GUARDS):
            graph.erase_node(node)
    module = GraphModule(unlifted, graph)
    graph.eliminate_dead_code()
    return module.float().eval()


def _set_for_inference(module: GraphModule, name: str) -> None:
    for node in module.graph.nodes:
        for argument, value in _arguments(node).items():
            if argument in INFERENCE_ARGUMENTS:
                _set_argument(node, argument, INFERENCE_ARGUMENTS[argument])
            if argument == "training" and value and "batch_norm" in _operator_name(node):
                raise batch_statistics_error(name)
    module.recompile()


def _free_batch_size(module: GraphModule) -> bool:
    """Read the batch size from the input wherever a shape starts with it, if it was fixed.

    Without `dynamic_shapes`, `x.view(x.size(0), -1)` is saved as `x.view(2, -1)`.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    batch_size = inputs[0].meta["val"].shape[0]
    if not isinstance(batch_size, int):
        return False
    with module.graph.inserting_after(inputs[-1]):
        rows = module.graph.call_function(torch.ops.aten.sym_size.int, (inputs[0], 0))
    for node in module.graph.nodes:
        for argument, value in _arguments(node).items():
            is_shape = argument in ("size", "shape") and isinstance(value, list | tuple)
            if is_shape and value and value[0] == batch_size:
                _set_argument(node, argument, [rows, *value[1:]])
    module.recompile()
    return True


def _check_batch_size_is_free(
    module: GraphModule, example: tuple[torch.Tensor, ...], path: Path
) -> None:
    """At the saved size the module is the program itself, so two batches must equal them joined."""
    other = [tensor.roll(1) for tensor in example]
    joined = [torch.cat(pair) for pair in zip(example, other, strict=True)]
    try:
        with torch.no_grad():
            runs = [pytree.tree_leaves(module(*batch)) for batch in (example, other, joined)]
        for first, second, both in zip(*runs, strict=True):
            if torch.is_tensor(both) and first.shape[:1] == example[0].shape[:1]:
                torch.testing.assert_close(both, torch.cat([first, second]), rtol=1e-3, atol=1e-4)
    except (RuntimeError, AssertionError) as error:
        raise EdgeuqError(
            f"{path} only runs on batches of {len(example[0])}. Export it again from two rows or "
            "more, with dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], an entry for each input."
        ) from error


def _operator_name(node: Node) -> str:
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else ""


def _argument_names(node: Node) -> list[str]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    return [argument.name for argument in node.target._schema.arguments]


def _arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name; none for any other node."""
    names = _argument_names(node)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs) if names else {}


def _set_argument(node: Node, name: str, value: Any) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(_argument_names(node).index(name), value)
