"""Reading and adding nodes: the few moves that every rewrite makes."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.arrays import Array

# The oldest opset with LayerNormalization and with axes as inputs. Older runtimes and other
# providers cover it better than any later one.
OPSET = 18
IR_VERSION = 10
CONTRIB = "com.microsoft"


class Builder:
    """Adds nodes to a graph, before an anchor node or else at the end."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.before: ir.Node | None = None
        self._taken = {*ir.convenience.create_value_mapping(graph), *(node.name for node in graph)}
        self._numbers = itertools.count()

    def __call__(self, op_type: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        """Inputs that are not values become constants; a list of ints becomes int64."""
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        name = self.fresh_name(op_type.lower())
        node = ir.node(op_type, values, attributes, domain=domain, name=name)
        node.outputs[0].name = name
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node.outputs[0]

    def constant(self, values: Any, stem: str = "constant") -> ir.Value:
        array = np.asarray(values, np.int64 if isinstance(values, list | int) else None)
        name = self.fresh_name(stem)
        tensor = ir.tensor(array, name=name)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def fresh_name(self, stem: str) -> str:
        names = (f"{stem}.{number}" for number in self._numbers)
        return next(name for name in names if name not in self._taken)


def name_of(value: ir.Value) -> str:
    assert value.name is not None
    return value.name


def operand(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def constant_of(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def operands(node: ir.Node) -> Iterator[ir.Value]:
    """What a node reads, with the outer values that the branches of an If or a Loop read."""
    yield from (value for value in node.inputs if value is not None)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from (value for value in operands(inner) if value.graph is node.graph)


def downstream(graph: ir.Graph, sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources, and every value computed from their contents rather than their shapes."""
    reached = set(sources)
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(operands(node)):
            reached.update(node.outputs)
    return reached


def take_over(old: ir.Value, new: ir.Value) -> None:
    """Make `new` stand for `old` everywhere, under its name, which the manifest may hold."""
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = f"{new.name}.replaced", old.name


def prune(model: ir.Model) -> None:
    passes.RemoveUnusedNodesPass()(model)
