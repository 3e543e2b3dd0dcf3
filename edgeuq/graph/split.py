"""Splitting a model into an encoder, which runs once, and a head, which runs for every draw."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.bundle import Graph, HeadGraph
from edgeuq.bundle.manifest import WHOLE_FILE
from edgeuq.graph.cut import crossing, extract, names
from edgeuq.graph.draws import SAMPLES, add_draws
from edgeuq.graph.edit import name_of, producer, prune
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import marked
from edgeuq.graph.structure import weighted_layers, work

ENCODER_FILE, HEAD_FILE = "encoder.onnx", "head.onnx"
# Up to so many bytes of weights and multiply-adds a row, a second call is much of a row's time.
_SMALL_BYTES, _SMALL_WORK = 2**18, 2**20


@dataclass(frozen=True)
class Split:
    stages: tuple[Graph, ...]  # empty where dropout falls on the input itself
    head: HeadGraph
    models: dict[str, ir.Model]  # by file name


def split(model: ir.Model, sampled: Collection[str], shapes: Shapes) -> Split:
    """The head is everything downstream of the sampled sites; with none, the last layer.

    A model without layers, as trees are, is all head.
    """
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
    weights = (value.const_value for value in graph.initializers.values())
    # A clip's input has samples, and its frames are the tokens.
    has_tokens = per_token or any("tokens" in shapes.axes(value) for value in graph.inputs)
    is_light = not has_tokens and total / shapes.probes[0].rows <= _SMALL_WORK
    if is_light and sum(each.nbytes for each in weights if each) <= _SMALL_BYTES:
        models[WHOLE_FILE] = _joined(models[ENCODER_FILE], models[HEAD_FILE])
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


def _joined(encoder: ir.Model, head: ir.Model) -> ir.Model:
    """Rows and masks in, samples out."""
    whole, part = encoder.clone(), head.clone().graph
    graph, known = whole.graph, ir.convenience.create_value_mapping(whole.graph)
    inputs, weights, nodes = list(part.inputs), list(part.initializers.values()), list(part)
    samples = part.outputs[0]
    for each in (part.inputs, part.outputs, part.initializers):
        each.clear()
    part.remove(nodes)
    for value in inputs:
        if value.name in known:
            value.replace_all_uses_with(known[name_of(value)])
        else:
            graph.inputs.append(value)
    for value in (*weights, *(output for node in nodes for output in node.outputs)):
        value.name = value.name and (SAMPLES if value is samples else f"head/{value.name}")
    for weight in weights:
        graph.register_initializer(weight)
    for node in nodes:
        node.name = node.name and f"head/{node.name}"
    graph.extend(nodes)
    graph.outputs[:] = [samples]
    prune(whole)
    return whole


def _first_nodes(graph: ir.Graph, sampled: Collection[str]) -> list[ir.Node]:
    sites = [node for node, mark in marked(graph).items() if mark.name in sampled]
    return [*(sites or weighted_layers(graph)[-1:] or graph), producer(graph.outputs[0])]


def _footprint(nodes: Iterable[ir.Node], shapes: Shapes) -> tuple[int, bool]:
    of_rows = [v for node in nodes for v in node.outputs if shapes.batch_axis(v) is not None]
    widest = max(map(shapes.values_per_row, of_rows), default=1)
    return widest, any("tokens" in shapes.axes(value) for value in of_rows)
