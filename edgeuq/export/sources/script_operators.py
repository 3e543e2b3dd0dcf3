"""TorchScript's operators, as Python calls.

Whatever touches a size is done in Python, where torch.export keeps it symbolic. TorchScript's own
versions would turn the batch size into a constant.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.spelling import option

_NUMBERS: tuple[type[Any], ...] = (int, float, torch.SymInt, torch.SymFloat)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _add_in_place(left: Any, right: Any, alpha: Any = 1) -> Any:
    left += right * alpha
    return left


def _divide(left: Any, right: Any, rounding: str | None = None) -> Any:
    if rounding is None:
        return left / right
    is_floor = rounding == "floor" or (left >= 0 and right > 0)
    return left // right if is_floor else math.trunc(left / right)


def _padded_convolution(tensor: Any, weight: Any, *args: Any) -> Any:
    return getattr(torch.ops.aten, f"conv{weight.dim() - 2}d").padding(tensor, weight, *args)


_ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::NumToTensor": lambda number: number,
    "prim::Print": lambda *_: None,
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::data": lambda tensor: tensor,
    "prim::device": lambda tensor: tensor.device,
    "prim::dtype": lambda tensor: torch.ops.prim.dtype(torch.empty(0, dtype=tensor.dtype)),
    "prim::is_nested": lambda tensor: tensor.is_nested,
    "prim::unchecked_cast": lambda value: value,
    "aten::Bool": bool,
    "aten::Float": torch.sym_float,
    "aten::Int": torch.sym_int,
    "aten::ScalarImplicit": lambda value: value if isinstance(value, _NUMBERS) else value.item(),
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    # Tracing records these two private operators, which have no translation to ONNX.
    "aten::_convolution": lambda *args: torch.ops.aten.convolution.default(*args[:9]),
    "aten::_convolution_mode": _padded_convolution,
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "aten::append": _append,
    "aten::dim": lambda tensor: tensor.dim(),
    "aten::format": lambda text, *items: text.format(*items),
    # Keeps Transformer layers off their fused path, which has no dropout in it.
    "aten::is_grad_enabled": lambda: True,
    "aten::len": lambda items: items.shape[0] if torch.is_tensor(items) else len(items),
    "aten::list": list,
    "aten::numel": lambda tensor: tensor.numel(),
    "aten::size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.size(dim),
    "aten::warn": lambda *_: None,
}
_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "aten::__contains__": operator.contains,
    "aten::add": lambda left, right, alpha=1: left + right * alpha,
    "aten::add_": _add_in_place,
    "aten::div": _divide,
    "aten::floor_divide": operator.floordiv,
    "aten::floordiv": operator.floordiv,
    "aten::mul": operator.mul,
    "aten::mul_": operator.imul,
    "aten::neg": operator.neg,
    "aten::remainder": operator.mod,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::sub": lambda left, right, alpha=1: left - right * alpha,
    "prim::max": lambda *items: max(*items),
    "prim::min": lambda *items: min(*items),
}


def call_operator(node: Any, args: list[Any]) -> Any:
    kind = node.kind()
    if kind in _ALWAYS:
        return _ALWAYS[kind](*args)
    if kind in _WITHOUT_TENSORS and not any(isinstance(arg, torch.Tensor) for arg in args):
        return _WITHOUT_TENSORS[kind](*args)
    if node.schema() == "(no schema)":
        raise EdgeuqError(
            f"The TorchScript model uses {kind}, which cannot be converted. Export its state_dict "
            f"instead, with {option('--code', 'FILE.py')} {option('--model', 'CLASS')}."
        )
    schema = torch._C.parse_schema(node.schema())
    namespace, name = schema.name.split("::")
    overloads = getattr(getattr(torch.ops, namespace), name)
    positional, keywords = [], {}
    for argument, value in zip(schema.arguments, args, strict=True):
        if isinstance(argument.type, torch.TensorType) and isinstance(value, _NUMBERS):
            value = torch.full((), value)
        if argument.kwarg_only:
            keywords[argument.name] = value
        else:
            positional.append(value)
    return getattr(overloads, schema.overload_name or "default")(*positional, **keywords)
