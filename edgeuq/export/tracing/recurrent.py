"""Tracing recurrent layers as ONNX's own operators, which torch.export would unroll."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

# For each of PyTorch's modes: ONNX's operator, and where ONNX expects PyTorch's gates.
_OPERATORS = {
    "LSTM": ("LSTM", (0, 3, 1, 2)),
    "GRU": ("GRU", (1, 0, 2)),
    "RNN_TANH": ("RNN", (0,)),
    "RNN_RELU": ("RNN", (0,)),
}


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
