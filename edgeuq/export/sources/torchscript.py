"""TorchScript archives, scripted or traced, run from Python one operator at a time.

Whatever touches a size is done in Python, where torch.export keeps it symbolic. TorchScript's own
versions would turn the batch size into a constant.

torch.export cannot see into TorchScript's own interpreter, and torch's converter needs example
inputs and removes dropout. Walking the graph here makes the same ATen calls from ordinary modules
with the original names, so it traces like any other model: shape checks and loops just run.
"""

import inspect
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.libraries import explained
from edgeuq.export.sources.source import INFERENCE_ARGUMENTS, Source, batch_statistics_error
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


def eager_module(script: Any, functions: Mapping[str, Any]) -> torch.nn.Module:
    """`functions` holds, by qualified name, the script functions that the module calls."""
    signature = inspect.Signature(
        [
            inspect.Parameter(
                argument.name,
                inspect.Parameter.POSITIONAL_OR_KEYWORD,
                default=argument.default_value
                if argument.has_default_value()
                else inspect.Parameter.empty,
            )
            for argument in script.forward.schema.arguments
        ]
    )

    def forward(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return Interpreted.forward(*bound.args)

    # Inputs are matched to the model by their names, so the outermost module shows the real ones.
    forward.__signature__ = signature  # type: ignore[attr-defined]
    root = type(script.original_name, (Interpreted,), {"forward": forward})
    module: torch.nn.Module = root(script, functions)
    return module.eval()


class Interpreted(torch.nn.Module):
    """One script module's twin, sharing its parameters."""

    def __init__(self, script: Any, functions: Mapping[str, Any]) -> None:
        super().__init__()
        self._interpreter = _Interpreter(script._c, functions)
        for name, parameter in script._parameters.items():
            self._parameters[name] = None if parameter is None else torch.nn.Parameter(parameter)
        self._buffers.update(script._buffers.items())
        for name, child in script._modules.items():
            self._modules[name] = Interpreted(child, functions)

    def forward(self, *args: Any, method: str = "forward") -> Any:
        # A module that was called twice while tracing has a method for each call.
        return self._interpreter.call(self._interpreter.script._get_method(method), (self, *args))


class _Interpreter:
    def __init__(self, script: Any, functions: Mapping[str, Any]) -> None:
        self.script = script
        self.functions = functions

    def __deepcopy__(self, memo: object) -> "_Interpreter":
        return self  # graphs cannot be copied, and are only read

    def call(self, function: Any, args: Sequence[Any]) -> Any:
        (result,) = self._run(function.graph, args, {})
        return result

    def _run(self, block: Any, args: Sequence[Any], values: dict[int, Any]) -> list[Any]:
        values.update(zip((value.unique() for value in block.inputs()), args, strict=True))
        for node in block.nodes():
            results = self._step(node, [values[value.unique()] for value in node.inputs()], values)
            values.update(zip((value.unique() for value in node.outputs()), results, strict=True))
        return [values[value.unique()] for value in block.outputs()]

    def _step(self, node: Any, args: list[Any], values: dict[int, Any]) -> Sequence[Any]:
        """The node's outputs."""
        match node.kind():
            case "prim::Constant":
                return [self._constant(node.output())]
            case "prim::GetAttr":
                return [_attribute(args[0], node.s("name"))]
            case "prim::CallMethod" if isinstance(args[0], Interpreted):
                return [_call_method(args[0], node.s("name"), args[1:])]
            case "prim::CallFunction":
                return [self.call(args[0], args[1:])]
            case "prim::If":
                then, otherwise = node.blocks()
                return self._run(then if args[0] else otherwise, (), values)
            case "prim::Loop":
                (body,) = node.blocks()
                limit, proceed, *carried = args
                for index in range(limit):
                    if not proceed:
                        break
                    proceed, *carried = self._run(body, (index, *carried), values)
                return carried
            case "prim::TupleUnpack" | "prim::ListUnpack":
                return list(args[0])
            case "prim::RaiseException":
                raise EdgeuqError(f"The TorchScript model rejects its input: {args[0]}")
        result = call_operator(node, args)
        count = node.outputsSize()
        return [result] if count == 1 else list(result) if count else []

    def _constant(self, value: Any) -> Any:
        if value.type().kind() == "FunctionType":
            return self.functions[value.type().annotation_str]
        constant = value.toIValue()
        # Tracing stores Python's numbers as tensors. As numbers, they keep sizes symbolic.
        is_number = isinstance(constant, torch.Tensor) and constant.dim() == 0
        return _item(constant) if is_number else constant


def _item(constant: torch.Tensor) -> Any:
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        return constant.item()


def _call_method(owner: Interpreted, method: str, args: Sequence[Any]) -> Any:
    if method.startswith("forward") and type(owner).forward is Interpreted.forward:
        return owner(*args, method=method)  # a real call, so that a trace records the module's path
    return Interpreted.forward(owner, *args, method=method)


def _attribute(owner: Interpreted, name: str) -> Any:
    if name in owner._modules or name in owner._parameters or name in owner._buffers:
        return getattr(owner, name)
    return owner._interpreter.script.getattr(name)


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
