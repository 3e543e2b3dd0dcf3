"""Programs saved by torch.export.save, made ready to be traced again at any size.

There, `x.view(x.size(0), -1)` is saved as `x.view(2, -1)`. Which 2 was the batch size can only be
guessed, so the guess is then put to the test.
"""

import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.export.pt2_archive import PT2ArchiveReader, constants
from torch.export.pt2_archive._package import load_pt2
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.pickles import named_objects, trust_remedy
from edgeuq.export.sources.source import INFERENCE_ARGUMENTS, Source, batch_statistics_error
from edgeuq.export.sources.weights import listed

_GUARDS = ("aten::_assert_", "aten::sym_constrain_range")

_SAME_SHAPE = ("aten::to", "aten::contiguous", "aten::detach")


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
    if example:
        free_batch_size(module, example, str(path))
    _name_dropouts(module)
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
                raise EdgeuqError(f"Opening {path} would run {code}. {trust_remedy()}")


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
        if (is_constant and not node.users) or operator_name(node).startswith(_GUARDS):
            graph.erase_node(node)
    module = GraphModule(unlifted, graph)
    graph.eliminate_dead_code()
    return module.float().eval()


def _set_for_inference(module: GraphModule, name: str) -> None:
    for node in module.graph.nodes:
        for argument, value in arguments(node).items():
            if argument in INFERENCE_ARGUMENTS:
                set_argument(node, argument, INFERENCE_ARGUMENTS[argument])
            if argument == "training" and value and "batch_norm" in operator_name(node):
                raise batch_statistics_error(name)
    module.recompile()


class _Dropout(torch.nn.Module):
    def __init__(self, operator: Any) -> None:
        super().__init__()
        self.operator = operator

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.operator(*args, **kwargs)


def _name_dropouts(module: GraphModule) -> None:
    """Call each dropout from a module at its first path, which is how a new trace learns it."""
    for node in module.graph.nodes:
        if "dropout" not in operator_name(node):
            continue
        path, _ = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
        path = re.sub(r"@\d+", "", path)  # marks a module's later calls
        taken = dict(module.named_modules()).get(path)
        if taken is not None and getattr(taken, "operator", None) != node.target:
            path = f"{path}.{node.name}".lstrip(".")
        module.add_submodule(path, _Dropout(node.target))
        node.op, node.target = "call_module", path
    module.recompile()


def free_batch_size(module: GraphModule, example: Sequence[torch.Tensor], name: str) -> None:
    inputs = module.graph.find_nodes(op="placeholder")
    saved_size = inputs[0].meta["val"].shape[0]
    if not isinstance(saved_size, int):
        return
    with module.graph.inserting_after(inputs[-1]):
        batch_size = module.graph.call_function(torch.ops.aten.sym_size.int, (inputs[0], 0))
    states = _recurrent_states(module)
    for node in module.graph.nodes:
        axis = 1 if node in states else 0
        for argument, shape in arguments(node).items():
            is_shape = argument in ("size", "shape") and isinstance(shape, list | tuple)
            if is_shape and len(shape) > axis and shape[axis] == saved_size:
                set_argument(node, argument, [*shape[:axis], batch_size, *shape[axis + 1 :]])
    module.recompile()
    # The LSTM kernel does not check its state's shape, and a wrong one corrupts memory.
    states_are_free = all(batch_size in state.all_input_nodes for state in states)
    if not (states_are_free and _scores_joined_batches_alike(module, example)):
        raise EdgeuqError(
            f"{name} only runs on batches of {saved_size}. Export it again from two rows or more, "
            "with dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], an entry for each input."
        )


def _recurrent_states(module: GraphModule) -> set[Node]:
    """The nodes that make the first states of recurrent layers: `[layers, batch, units]`."""
    states = set()
    for node in module.graph.nodes:
        if "num_layers" in arguments(node):
            for state in pytree.tree_leaves(arguments(node).get("hx", [])):
                while operator_name(state) in _SAME_SHAPE:
                    state = state.args[0]
                states.add(state)
    return states


def _scores_joined_batches_alike(module: GraphModule, example: Sequence[torch.Tensor]) -> bool:
    """At the saved size the module still is the program, which makes that size the reference."""
    other = [tensor.roll(1) for tensor in example]
    joined = [torch.cat(pair) for pair in zip(example, other, strict=True)]
    try:
        with torch.no_grad():
            runs = [pytree.tree_leaves(module(*batch)) for batch in (example, other, joined)]
        for first, second, both in zip(*runs, strict=True):
            if torch.is_tensor(first) and first.shape[:1] == example[0].shape[:1]:
                torch.testing.assert_close(both, torch.cat([first, second]), rtol=1e-3, atol=1e-4)
    except (RuntimeError, AssertionError):
        return False
    return True


def operator_name(node: Node) -> str:
    """Such as `aten::view`; empty for any other node."""
    return node.target._schema.name if isinstance(node.target, torch._ops.OpOverload) else ""


def _argument_names(node: Node) -> list[str]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return []
    return [argument.name for argument in node.target._schema.arguments]


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name; none for any other node."""
    names = _argument_names(node)
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs) if names else {}


def set_argument(node: Node, name: str, value: Any) -> None:
    if name in node.kwargs:
        node.update_kwarg(name, value)
    else:
        node.update_arg(_argument_names(node).index(name), value)
