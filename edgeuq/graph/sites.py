"""Dropout sites in a graph. Until the cut, each is an Identity node that carries a label."""

import ast
import json
from collections import Counter
from dataclasses import asdict, dataclass

import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, producer

_KEY = "edgeuq.site"
SCOPE = "edgeuq.scope"  # on any node: the path of the module that it came from


@dataclass(frozen=True)
class Mark:
    name: str
    rate: float
    channels: bool = False  # whole channels drop, as in Dropout2d


def mark_of(node: ir.Node) -> Mark | None:
    stored = node.metadata_props.get(_KEY)
    return None if stored is None else Mark(**json.loads(stored))


def set_mark(node: ir.Node, mark: Mark) -> None:
    node.domain, node.op_type, node.version = "", "Identity", None
    node.attributes.clear()
    node.resize_inputs(1)
    node.metadata_props[_KEY] = json.dumps(asdict(mark))


def marked(graph: ir.Graph) -> dict[ir.Node, Mark]:
    return {node: mark for node in graph if (mark := mark_of(node))}


def insert_site(graph: ir.Graph, layer: ir.Node, mark: Mark) -> None:
    """Put a site on the input of a layer."""
    build = Builder(graph)
    build.before = layer
    dropped = build("Identity", layer.inputs[0])
    layer.replace_input_with(0, dropped)
    set_mark(producer(dropped), mark)


def mark_onnx_dropouts(graph: ir.Graph) -> None:
    """Turn each ONNX Dropout node into a site, which also switches it off."""
    names = SiteNames()
    for node in graph:
        if node.op_type == "Dropout" and not any(mask.uses() for mask in node.outputs[1:]):
            ratio = constant_of(node.inputs[1]) if len(node.inputs) > 1 else None
            rate = 0.5 if ratio is None else round(float(ratio.item()), 6)  # ONNX's default
            node.resize_outputs(1)
            set_mark(node, Mark(names.next(node.metadata_props.get(SCOPE) or "dropout"), rate))


def traced_scope(node: ir.Node) -> str:
    """The innermost module that PyTorch's exporter recorded; its list ends with the operator."""
    scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
    return str(scopes[-2]) if len(scopes) > 1 else ""


class SiteNames:
    """A module that is called again gives `name#2`, and so on."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()

    def next(self, name: str) -> str:
        self._calls[name] += 1
        return name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
