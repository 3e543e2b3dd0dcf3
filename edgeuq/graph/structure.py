"""A graph's anatomy, found with no knowledge of its architecture: layers, blocks and work."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.graph.edit import downstream, operand
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import SCOPE

# With how many products of the size of its result each one holds.
_PRODUCTS = {"MatMul": 1, "Gemm": 1, "MatMulIntegerToFloat": 1, "QAttention": 3}
_CONVOLUTIONS = {"Conv": 1, "QLinearConv": 3}  # with the position of the weights
_RECURRENT = ("LSTM", "GRU", "RNN")
EXACT = "edgeuq.exact"  # on a node of fixed signal processing, which is no layer and stays fp32


@dataclass(frozen=True)
class RepeatedBlock:
    """One of a run of repeated modules, such as a transformer layer."""

    nodes: tuple[ir.Node, ...]
    output: ir.Value


def weighted_layers(graph: ir.Graph) -> list[ir.Node]:
    """The nodes that multiply the rows by weights, in order."""
    from_rows = downstream(graph, graph.inputs)
    return [
        node
        for node in graph
        if node.op_type in (*_PRODUCTS, *_RECURRENT, *_CONVOLUTIONS)
        and node.inputs[0] in from_rows
        and node.inputs[1] not in from_rows
        and EXACT not in node.metadata_props
    ]


def find_blocks(graph: ir.Graph) -> list[RepeatedBlock]:
    """The numbered siblings, such as `layer.0` to `layer.5`, that hold the most layers."""
    runs: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for layer in weighted_layers(graph):
        parts = layer.metadata_props.get(SCOPE, "").split(".")
        for depth, part in enumerate(parts[:-1]):
            if part.isdigit():
                siblings = runs[".".join(parts[:depth])]
                siblings[".".join(parts[: depth + 1])].add(".".join(parts[depth + 1 :]))
    repeated = [run for run in runs.values() if _repeats(list(run.values()))]
    largest = max(repeated, key=lambda run: sum(map(len, run.values())), default={})
    blocks = [_block(graph, scope) for scope in largest]
    return [block for block in blocks if block is not None]


def _repeats(layer_names: list[set[str]]) -> bool:
    alike = len({frozenset(names) for names in layer_names}) < len(layer_names)
    return alike and all(len(names) > 1 for names in layer_names)


def _block(graph: ir.Graph, scope: str) -> RepeatedBlock | None:
    nodes = [n for n in graph if f"{n.metadata_props.get(SCOPE, '')}.".startswith(f"{scope}.")]
    inside = set(nodes)
    from_rows = downstream(graph, graph.inputs)
    leaving = [
        value
        for node in nodes
        for value in node.outputs
        if value in from_rows and not inside.issuperset(value.consumers())
    ]
    return RepeatedBlock(tuple(nodes), leaving[-1]) if leaving else None


def work(nodes: Iterable[ir.Node], shapes: Shapes) -> float:
    """The arithmetic of one probe through these nodes, in multiply-adds; never 0."""
    return float(sum(_work(node, shapes) for node in nodes) or 1)


def _work(node: ir.Node, shapes: Shapes) -> int:
    results = [value for value in node.outputs if value in shapes]
    if not results or node.op_type in ("Identity", "Reshape", "Shape", "Constant"):
        return 0
    size = math.prod(shapes.sizes(results[0])[0])
    if node.op_type in _PRODUCTS:
        return _PRODUCTS[node.op_type] * size * shapes.sizes(operand(node, 0))[0][-1]
    if node.op_type in _CONVOLUTIONS:
        return size * math.prod(shapes.sizes(operand(node, _CONVOLUTIONS[node.op_type]))[0][1:])
    if node.op_type in _RECURRENT:
        steps, weights, recurrence = (shapes.sizes(operand(node, i))[0] for i in range(3))
        return math.prod(steps[:2]) * (math.prod(weights) + math.prod(recurrence))
    return size
