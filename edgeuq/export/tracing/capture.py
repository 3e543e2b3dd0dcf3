"""Tracing a PyTorch model into an ONNX graph, with its dropout sites marked and its length free."""

import contextlib
import functools
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from edgeuq.errors import EdgeuqError, first_line
from edgeuq.export.tracing.dropout_calls import Call, intercept_dropout
from edgeuq.graph.edit import OPSET
from edgeuq.graph.sites import SCOPE, Mark, set_mark, traced_scope
from edgeuq.modalities.modality import ModelInput
from edgeuq.spelling import where_it_arose

Predict = Callable[[torch.nn.Module, Mapping[str, torch.Tensor]], torch.Tensor]

_DOMAIN = "edgeuq"

# For each of PyTorch's modes: ONNX's operator, and where ONNX expects PyTorch's gates.
_OPERATORS = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}

_POOLS = {
    f"{adaptive}{kind}_pool{rank}d": (reduce, rank, bool(adaptive))
    for adaptive in ("", "adaptive_")
    for kind, reduce in (("max", torch.amax), ("avg", torch.mean))
    for rank in (1, 2)
}
_PLAIN = {"padding": 0, "dilation": 1, "return_indices": False, "divisor_override": None}


class _Traced(torch.nn.Module):
    """Gives the tracer positional tensors in, and one tensor out."""

    def __init__(
        self, model: torch.nn.Module, predict: Predict, names: list[str], rates: Mapping[str, float]
    ) -> None:
        super().__init__()
        self.model = model
        self._predict = predict
        self._names = names
        self._rates = rates
        is_recurrent = any(isinstance(each, torch.nn.RNNBase) for each in model.modules())
        self._packing = Unpacked if is_recurrent else contextlib.nullcontext

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        with self._packing(), WholePooling(), intercept_dropout(self.model, self._mark):
            return self._predict(self.model, dict(zip(self._names, tensors, strict=True)))

    def _mark(self, call: Call, tensor: torch.Tensor) -> torch.Tensor | None:
        if call.name not in self._rates:
            return None
        attributes: dict[str, Any] = {"site": call.name, "channels": int(call.kind == "channels")}
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::Site",
            [tensor],
            attributes,
            dtype=tensor.dtype,
            shape=tensor.shape,
            version=1,
        )


def capture(
    spare_copy: torch.nn.Module,
    predict: Predict,
    inputs: Sequence[ModelInput],
    example: Mapping[str, torch.Tensor],
    rates: Mapping[str, float],
) -> ir.Model:
    trace_recurrent_layers_whole(spare_copy)
    names = [item.name for item in inputs]
    free = torch.export.Dim.AUTO
    axes = tuple(
        {i: free for i, n in enumerate(item.shape) if isinstance(n, str)} for item in inputs
    )
    try:
        # A failed trace prints the whole partial graph.
        with torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(
                _Traced(spare_copy, predict, names, rates).eval(),
                tuple(example.values()),
                dynamic_shapes=(axes,),
                strict=False,
            )
            exported = torch.onnx.export(
                program, input_names=names, opset_version=OPSET, verbose=False
            )
    except Exception as error:
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) else None
        raise EdgeuqError(
            f"PyTorch cannot trace this model: {first_line(cause or error)}. Its forward must not "
            f"branch on a tensor's values or leave PyTorch. {where_it_arose()}"
        ) from error
    assert exported is not None
    model: ir.Model = exported.model
    _mark_sites(model, rates)
    _lay_out_weights(model)
    return model


def _mark_sites(model: ir.Model, rates: Mapping[str, float]) -> None:
    for node in model.graph:
        node.metadata_props[SCOPE] = traced_scope(node).removeprefix("model").lstrip(".")
        if node.domain == _DOMAIN:
            name = node.attributes["site"].as_string()
            set_mark(node, Mark(name, rates[name], bool(node.attributes["channels"].as_int())))
    model.opset_imports.pop(_DOMAIN, None)


def _lay_out_weights(model: ir.Model) -> None:
    """A transposed weight is a view, which each save would write one number at a time."""
    for value in model.graph.initializers.values():
        raw = getattr(value.const_value, "raw", None)
        if isinstance(raw, np.ndarray) and not raw.flags.c_contiguous:
            value.const_value = ir.tensor(np.ascontiguousarray(raw), name=value.name)


def trace_recurrent_layers_whole(module: torch.nn.Module) -> None:
    """Changes the module for good, so that it can only be traced."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.RNNBase) and not layer.proj_size:
            for depth in range(layer.num_layers):
                for name, weights in _onnx_weights(layer, depth).items():
                    layer.register_buffer(f"onnx_{name}{depth}", weights)
            layer.forward = functools.partial(_forward, layer)


class Unpacked(TorchFunctionMode):
    """Makes packing a sequence do nothing, which is exact: such a model's rows are never padded."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "_pack_padded_sequence":
            sequence, lengths, batch_first = args
            return sequence.transpose(0, 1) if batch_first else sequence, lengths
        if name == "_pad_packed_sequence":
            sequence, lengths, batch_first = args[:3]
            return sequence.transpose(0, 1) if batch_first else sequence, lengths
        if name == "sort" and args[0].dtype == torch.int64 and args[0].dim() == 1:
            return args[0], torch.arange(args[0].size(0))  # the lengths, which are all equal
        return func(*args, **kwargs or {})


def _onnx_weights(layer: Any, depth: int) -> dict[str, torch.Tensor]:
    order = _OPERATORS[layer.mode][1]

    def stacked(kind: str) -> torch.Tensor:
        names = [f"{kind}_l{depth}", f"{kind}_l{depth}_reverse"][: 1 + layer.bidirectional]
        no_bias = torch.zeros(len(order) * layer.hidden_size)
        gates = [getattr(layer, name, no_bias).detach().chunk(len(order)) for name in names]
        return torch.stack([torch.cat([each[gate] for gate in order]) for each in gates])

    biases = torch.cat([stacked("bias_ih"), stacked("bias_hh")], dim=1)
    return {"w": stacked("weight_ih"), "r": stacked("weight_hh"), "b": biases}


def _forward(layer: Any, input: Any, hx: Any = None) -> Any:
    operator, directions = _OPERATORS[layer.mode][0], 1 + layer.bidirectional
    attributes: dict[str, Any] = {
        "hidden_size": layer.hidden_size,
        "direction": "bidirectional" if layer.bidirectional else "forward",
    }
    attributes |= {"linear_before_reset": 1} if operator == "GRU" else {}
    attributes |= {"activations": ["Relu"] * directions} if layer.mode == "RNN_RELU" else {}
    is_packed = isinstance(input, PackedSequence)
    sequence = input.data if is_packed else input.transpose(0, 1) if layer.batch_first else input
    initial = () if hx is None else hx if operator == "LSTM" else (hx,)
    finals = []
    for depth in range(layer.num_layers):
        steps, rows = sequence.size(0), sequence.size(1)
        states = [[directions, rows, layer.hidden_size]] * (2 if operator == "LSTM" else 1)
        weights = [getattr(layer, f"onnx_{name}{depth}") for name in "wrb"]
        starts = [state[depth * directions : (depth + 1) * directions] for state in initial]
        outputs, *final = torch.onnx.ops.symbolic_multi_out(
            operator,
            [sequence, *weights, *([None, *starts] if starts else [])],
            attributes,
            dtypes=[torch.float32] * (1 + len(states)),
            shapes=[[steps, directions, rows, layer.hidden_size], *states],
        )
        sequence = outputs.transpose(1, 2).reshape(steps, rows, -1)
        finals.append(final)
    state = tuple(torch.cat(each) for each in zip(*finals, strict=True))
    if is_packed:
        sequence = PackedSequence(sequence, *input[1:])
    elif layer.batch_first:
        sequence = sequence.transpose(0, 1)
    return sequence, state if operator == "LSTM" else state[0]


class WholePooling(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        pool = _POOLS.get(getattr(func, "__name__", "").partition(".")[0])
        if pool and len(args) in (1, 2) and all(kwargs.get(k, v) == v for k, v in _PLAIN.items()):
            reduce, rank, adaptive = pool
            given = (
                args[1] if len(args) > 1 else kwargs.get("kernel_size", kwargs.get("output_size"))
            )
            sizes = given if isinstance(given, tuple | list) else [given] * rank
            whole = [1] * rank if adaptive else args[0].shape[-rank:]
            # Compared as text, since == on a free size would fix it at the example's value.
            if list(map(str, sizes)) == list(map(str, whole)):
                return reduce(args[0], dim=list(range(-rank, 0)), keepdim=True)
        return func(*args, **kwargs)
