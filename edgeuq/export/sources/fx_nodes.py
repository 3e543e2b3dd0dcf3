"""Reading and editing the ATen calls of an FX graph by argument name."""

from typing import Any

import torch
from torch.fx import Node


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
