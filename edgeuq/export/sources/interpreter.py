"""Running TorchScript from Python, one operator at a time.

torch.export cannot see into TorchScript's own interpreter, and torch's converter needs example
inputs and removes dropout. Walking the graph here makes the same ATen calls from ordinary modules
with the original names, so it traces like any other model: shape checks and loops just run.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.export.sources.script_operators import call_operator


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
