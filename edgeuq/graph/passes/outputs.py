"""Bringing a model's output to the form that heads share: [batch, outputs], before any softmax."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import Builder, operand
from edgeuq.graph.shapes import Shapes

Activation = Literal["softmax", "log-softmax", "sigmoid", "log-sigmoid"]

_ROUNDING = 1e-4
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity", "Cast")
_ACTIVATIONS: dict[tuple[str, ...], Activation] = {
    ("Softmax",): "softmax",
    ("LogSoftmax",): "log-softmax",
    ("Log", "Softmax"): "log-softmax",
    ("Sigmoid",): "sigmoid",
    ("Log", "Sigmoid"): "log-sigmoid",
}


def are_shares(outputs: Array) -> bool:
    """A forest's votes may add up to just over 1, which leaves the other class just under 0."""
    return bool(outputs.min() >= -_ROUNDING and outputs.max() <= 1 + _ROUNDING)


def final_activation(graph: ir.Graph, shapes: Shapes) -> tuple[Activation | None, ir.Value]:
    """The activation that ends the graph, if one does, and the value that goes into it."""
    value, steps = graph.outputs[0], []
    while (node := value.producer()) is not None:
        if node.op_type not in _RESHAPING:
            steps.append(node.op_type)
            over_rows = "Softmax" in node.op_type and _axis(node, shapes) == "batch"
            if tuple(steps) in _ACTIVATIONS and not over_rows:
                return _ACTIVATIONS[tuple(steps)], operand(node, 0)
            if steps != ["Log"]:
                break
        value = operand(node, 0)
    return None, graph.outputs[0]


def _axis(softmax: ir.Node, shapes: Shapes) -> int | str:
    return shapes.axes(softmax.outputs[0])[softmax.attributes.get_int("axis", -1)]


def set_output(
    graph: ir.Graph, value: ir.Value, width: int, *, holds: str = "logits", binary: bool = False
) -> None:
    """Make `value` the graph's only output. `binary` turns one output into two classes' logits."""
    build = Builder(graph)
    if value.dtype != ir.DataType.FLOAT:
        value = build("Cast", value, to=int(ir.DataType.FLOAT))
    value = build("Reshape", value, [-1, width])
    if binary and holds == "logits":
        # Opposite halves keep the energy the same whichever class is the likely one.
        value = build("Mul", value, np.array([-0.5, 0.5], np.float32))
    elif binary:
        positive = build("Exp", value) if holds == "log-probabilities" else value
        value = build("Concat", build("Sub", np.float32(1), positive), positive, axis=1)
    if holds == "probabilities" or (binary and holds != "logits"):
        value = _log(build, value)
    graph.outputs[:] = [value]


def to_log_concentrations(graph: ir.Graph, holds: str) -> None:
    """From a Dirichlet's `concentration`, `log-concentration` or `evidence`, which is 1 less."""
    build, value = Builder(graph), graph.outputs[0]
    if holds == "evidence":
        value = build("Add", value, np.float32(1))
    if holds != "log-concentration":
        graph.outputs[:] = [_log(build, value)]


def to_log_variance(graph: ir.Graph, holds: str) -> None:
    """From a mean and its `variance`, `log-variance` or `std`."""
    if holds != "log-variance":
        build = Builder(graph)
        mean, spread = (build("Slice", graph.outputs[0], [at], [at + 1], [1]) for at in (0, 1))
        logs = build("Mul", _log(build, spread), np.float32(2 if holds == "std" else 1))
        graph.outputs[:] = [build("Concat", mean, logs, axis=1)]


def join_outputs(graph: ir.Graph, values: Sequence[ir.Value]) -> None:
    """Make values of one number a row the columns of the graph's only output."""
    build = Builder(graph)
    columns = [build("Reshape", value, [-1, 1]) for value in values]
    joined = build("Concat", *columns, axis=1)
    joined.type = values[0].type
    graph.outputs[:] = [joined]


def _log(build: Builder, value: ir.Value) -> ir.Value:
    return build("Log", build("Max", value, np.finfo(np.float32).tiny))
