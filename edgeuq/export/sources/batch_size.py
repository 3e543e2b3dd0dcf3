"""Freeing the batch size of a program that was exported without `dynamic_shapes`.

There, `x.view(x.size(0), -1)` is saved as `x.view(2, -1)`. Which 2 was the batch size can only be
guessed, so the guess is then put to the test.
"""

from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.fx_nodes import arguments, operator_name, set_argument

_SAME_SHAPE = ("aten::to", "aten::contiguous", "aten::detach")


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
