"""From a source model to a checked fp32 bundle, and from there to a reduced precision."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from edgeuq.bundle import Precision
from edgeuq.errors import EdgeuqError, first_line, warn
from edgeuq.export import site_selection
from edgeuq.export.assembly import Blueprint
from edgeuq.export.assumptions import Assumption
from edgeuq.export.modalities.plan import InputPlan
from edgeuq.export.parity import MaskedReference
from edgeuq.export.tasks.plan import OutputPlan
from edgeuq.export.tracing.onnx_model import run_with_masks
from edgeuq.export.tracing.source_model import SourceModel
from edgeuq.export.tracing.torch_model import TorchModel
from edgeuq.graph.cut import names
from edgeuq.graph.edit import prune
from edgeuq.graph.int8.per_token import quantise
from edgeuq.graph.passes.attention import fuse_attention, limit_mask_fills
from edgeuq.graph.passes.fp16 import to_half
from edgeuq.graph.passes.peepholes import drop_idle_reshapes, reorder_gelu
from edgeuq.graph.passes.shorten import shorten
from edgeuq.graph.passes.spectra import prepare_spectra
from edgeuq.graph.passes.views import add_views
from edgeuq.graph.shapes import Shapes, probe_shapes
from edgeuq.graph.sites import marked
from edgeuq.graph.structure import find_blocks, weighted_layers
from edgeuq.spelling import option

_TRACED_ROWS, _TRACED_TOKENS, _ROOMY_TOKENS = 5, 17, 99


@dataclass(frozen=True)
class Converted:
    """The whole model as one shortened fp32 graph, with its sites still marked."""

    model: ir.Model
    shapes: Shapes
    blueprint: Blueprint
    choices: Sequence[site_selection.SamplingChoice]
    masked_reference: MaskedReference

    @property
    def batch_axes(self) -> dict[str, int]:
        sites = marked(self.model.graph).items()
        return {mark.name: self.shapes.batch_axis(node.outputs[0]) or 0 for node, mark in sites}


def convert(
    source: SourceModel,
    described: dict[str, str],
    assumed: Sequence[Assumption],
    inputs: InputPlan,
    plan_output: Callable[[ir.Graph, Shapes], OutputPlan],
    sample: str,
    add_dropout: float | None,
    scratch: Path,
) -> Converted:
    # A trace at a model's longest length would take that length for its only one.
    has_room = inputs.within_limits(_ROOMY_TOKENS) >= _ROOMY_TOKENS
    traced_tokens = _TRACED_TOKENS if has_room else inputs.probes()[0].tokens - 1
    captured = source.capture(inputs.inputs, inputs.generate(_TRACED_ROWS, traced_tokens, 0).feed)
    model, graph = captured.model, captured.model.graph
    by_name = {value.name: value for value in graph.inputs}
    for item in inputs.inputs:
        by_name[item.name].shape = ir.Shape(item.shape)
    inputs = inputs.with_graph(model, scratch)
    shapes = probe(model, inputs, scratch)
    if prepare_spectra(model, shapes):
        shapes = probe(model, inputs, scratch)
    blocks = find_blocks(graph)
    if add_dropout is not None:
        site_selection.add_dropout(graph, blocks, shapes, sample, add_dropout)
    dial = site_selection.read_dial(graph, blocks, shapes)
    sampled = dial.select(sample)
    masked_reference: MaskedReference
    if isinstance(source, TorchModel) and site_selection.ADDED_SITE not in sampled:
        masked_reference = source.run
    else:
        masked_reference = functools.partial(run_with_masks, model.clone(), scratch=scratch)

    outputs = plan_output(graph, shapes)
    mask = next((by_name[i.name] for i in inputs.inputs if i.role == "attention_mask"), None)
    views = add_views(graph, shapes, blocks, mask)
    prune(model)
    limit_mask_fills(model)
    shorten(model, shapes)
    reorder_gelu(graph)
    shapes = probe(model, inputs, scratch)
    choices = site_selection.choices(graph, dial, sample, shapes)
    drop_idle_reshapes(model, shapes)
    if fuse_attention(model, shapes, sampled):
        shapes = probe(model, inputs, scratch)
        drop_idle_reshapes(model, shapes)
    blueprint = Blueprint(
        source=described,
        source_assumed=(*assumed, *source.assumed),
        inputs=inputs,
        outputs=outputs,
        sites=(*site_selection.list_sites(dial, sampled), *captured.unreached),
        views=views,
        block_outputs=names(block.output for block in blocks),
    )
    return Converted(model, shapes, blueprint, choices, masked_reference)


def reduce_precision(
    converted: Converted, precision: Precision, scratch: Path, *, has_begun: bool = False
) -> Shapes:
    """Rewrites the converted graph in place. With `has_begun`, some layers are int8 already."""
    model, inputs = converted.model, converted.blueprint.inputs
    shapes = probe(model, inputs, scratch)
    if precision == "int8":
        layers = quantise(model, shapes)
    else:
        layers = to_half(model, shapes, unbounded=inputs.unbounded)
        if not layers and inputs.unbounded and len(weighted_layers(model.graph)) > 1:
            warn(
                "Every layer stays fp32, since each is the last or reads numbers that may not fit "
                f"fp16. Leave out {option('--precision')}."
            )
            return probe(model, inputs, scratch)
    if not layers and not has_begun:
        raise EdgeuqError(
            f"The model has no layer that {precision} would make smaller or faster. Leave out "
            f"{option('--precision')}."
        )
    return probe(model, inputs, scratch)


def probe(model: ir.Model, inputs: InputPlan, scratch: Path) -> Shapes:
    try:
        return probe_shapes(model, inputs.probes(), scratch)
    except EdgeuqError as error:
        raise EdgeuqError(
            f"The model's graph does not run at other sizes than it was traced with: "
            f"{first_line(error.__cause__ or error)}. Export it with a free batch size and length."
        ) from error
