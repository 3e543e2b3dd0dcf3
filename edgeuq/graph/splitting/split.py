"""Splitting a model into an encoder, which runs once, and a head, which runs for every draw."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.bundle import Graph, HeadGraph
from edgeuq.graph.edit import producer
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import marked
from edgeuq.graph.splitting.cut import crossing, extract, names
from edgeuq.graph.splitting.draws import add_draws
from edgeuq.graph.structure import weighted_layers, work

ENCODER_FILE, HEAD_FILE = "encoder.onnx", "head.onnx"


@dataclass(frozen=True)
class Split:
    stages: tuple[Graph, ...]  # empty where dropout falls on the input itself
    head: HeadGraph
    models: dict[str, ir.Model]  # by file name


def split(model: ir.Model, sampled: Collection[str], shapes: Shapes) -> Split:
    """The head is everything downstream of the sampled sites; with none, the last layer."""
    graph = model.graph
    head_nodes, features = crossing(graph, _first_nodes(graph, sampled), shapes)
    head_outputs = [value for value in graph.outputs if value.producer() in head_nodes]
    offered = [value for value in (*features, *graph.outputs) if value not in head_outputs]
    offered = [value for value in dict.fromkeys(offered) if not value.is_graph_input()]
    total = work(graph, shapes)

    models = {HEAD_FILE: extract(model, names(features), names(head_outputs))}
    widest, per_token = _footprint(head_nodes, shapes)
    share = work(head_nodes, shapes) / total
    noise = add_draws(models[HEAD_FILE], sampled, shapes)
    head = HeadGraph(
        file=HEAD_FILE,
        inputs=tuple(n for n in names(models[HEAD_FILE].graph.inputs) if n in names(features)),
        outputs=names(models[HEAD_FILE].graph.outputs),
        widest=widest,
        per_token=per_token,
        work=share,
        noise=noise,
    )
    if not offered:
        return Split((), head, models)
    models[ENCODER_FILE] = extract(model, (), names(offered))
    return Split((describe_stage(ENCODER_FILE, models[ENCODER_FILE], shapes, total),), head, models)


def head_share(graph: ir.Graph, sampled: Collection[str], shapes: Shapes) -> float:
    """The share of a pass that each sample repeats."""
    head_nodes, _ = crossing(graph, _first_nodes(graph, sampled), shapes)
    return work(head_nodes, shapes) / work(graph, shapes)


def describe_stage(file: str, stage: ir.Model, shapes: Shapes, total_work: float) -> Graph:
    widest, per_token = _footprint(stage.graph, shapes)
    return Graph(
        file=file,
        inputs=names(stage.graph.inputs),
        outputs=names(stage.graph.outputs),
        widest=widest,
        per_token=per_token,
        work=work(stage.graph, shapes) / total_work,
    )


def _first_nodes(graph: ir.Graph, sampled: Collection[str]) -> list[ir.Node]:
    sites = [node for node, mark in marked(graph).items() if mark.name in sampled]
    return [*(sites or weighted_layers(graph)[-1:]), producer(graph.outputs[0])]


def _footprint(nodes: Iterable[ir.Node], shapes: Shapes) -> tuple[int, bool]:
    of_rows = [v for node in nodes for v in node.outputs if shapes.batch_axis(v) is not None]
    widest = max(map(shapes.values_per_row, of_rows), default=1)
    return widest, any("tokens" in shapes.axes(value) for value in of_rows)
