"""Cutting an encoder into stages at the ends of its blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from edgeuq.graph.edit import name_of
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.splitting.cut import crossing, extract, names
from edgeuq.graph.structure import work

_LEAST_WORK_LEFT = 0.01  # after the last block, there is nothing to skip


@dataclass(frozen=True, eq=False)
class Cut:
    """A place where rows may leave the encoder."""

    block: int  # how many blocks lie before it
    output: str  # the last of those blocks' output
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


def cut_stages(encoder: ir.Model, ends: Sequence[Sequence[str]]) -> list[ir.Model]:
    """One stage for each list of values, which computes them from what earlier stages gave."""
    known = list(names(encoder.graph.inputs))
    stages = []
    for needed in ends:
        outputs = [name for name in needed if name not in known]
        stages.append(extract(encoder, known, outputs))
        known += outputs
    return stages
