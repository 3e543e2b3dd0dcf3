"""Cutting an encoder into stages at the ends of its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.graph.edit import downstream, name_of
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.splitting.cut import crossing, extract, names
from edgeuq.graph.structure import weighted_layers, work

_LEAST_WORK_LEFT = 0.01  # after the last block, there is nothing to skip
_ROUNDING = ("Round", "QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True, eq=False)
class Cut:
    """A place where rows may leave the encoder."""

    block: int  # how many blocks lie before it
    output: str  # the last of those blocks' output, or for the student the word vectors
    carried: dict[str, int]  # what is still needed after it, with each value's batch axis
    depth: float  # the share of the encoder's work that lies before it


def find_cuts(encoder: ir.Model, block_outputs: Sequence[str], shapes: Shapes) -> list[Cut]:
    graph = encoder.graph
    values = ir.convenience.create_value_mapping(graph)
    cuts = []
    for block, name in enumerate(block_outputs, 1):
        if name not in values or shapes.batch_axis(values[name]) is None:
            continue
        later, crosses = crossing(graph, values[name].consumers(), shapes)
        finished = [value for value in graph.outputs if value.producer() not in later]
        left = work(later, shapes) / work(graph, shapes)
        if _LEAST_WORK_LEFT <= left < 1:
            carried = {name_of(v): shapes.batch_axis(v) or 0 for v in (*crosses, *finished)}
            cuts.append(Cut(block, name, carried, 1 - left))
    return cuts


def find_word_vectors(graph: ir.Graph, ids: Sequence[ir.Value], shapes: Shapes) -> ir.Value | None:
    """The last vector for each token that no layer has yet worked on. Of several, the widest."""
    layers = [node.outputs[0] for node in weighted_layers(graph)]
    # An int8 model rounds a copy for its first layers.
    rounded = [node.outputs[0] for node in graph if node.op_type in _ROUNDING]
    untouched = downstream(graph, ids) - downstream(graph, [*layers, *rounded])

    def width(value: ir.Value) -> int:
        dtype = shapes.dtype(value)
        if dtype is None or not dtype.is_floating_point() or not is_per_token(value, shapes):
            return 0
        return max((size for size in shapes.axes(value) if isinstance(size, int)), default=0)

    found = [v for node in reversed(graph) for v in node.outputs if v in untouched and width(v) > 1]
    return max(found, key=width, default=None)


def is_per_token(value: ir.Value, shapes: Shapes) -> bool:
    """Whether it has a position for each token, so that an attention mask tells its padding."""
    probed = zip(shapes.probes, shapes.sizes(value), strict=True)
    has_tokens = all(len(sizes) == 3 and probe.tokens in sizes for probe, sizes in probed)
    return has_tokens and shapes.batch_axis(value) is not None


def cut_stages(encoder: ir.Model, ends: Sequence[Sequence[str]]) -> list[ir.Model]:
    """One stage for each list of values, which computes them from what earlier stages gave."""
    known = list(names(encoder.graph.inputs))
    stages = []
    for needed in ends:
        outputs = [name for name in needed if name not in known]
        stages.append(extract(encoder, known, outputs))
        known += outputs
    return stages
