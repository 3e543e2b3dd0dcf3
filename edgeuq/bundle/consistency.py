"""What must hold between the fields of a manifest, beyond each one's type."""

import itertools
import math
import re
from collections.abc import Iterator

from edgeuq.bundle.manifest import EarlyExit, Graph, Head, HeadGraph, Manifest
from edgeuq.limits import MAX_SAMPLES
from edgeuq.modalities.modality import MOST_PADDING, MOST_VALUES
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.samplers import Noise

_PLAIN_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")
_MOST_AXES = 16  # far above any real model's
_MOST_DISSENT_WEIGHT = 10


def first_fault(manifest: Manifest) -> str | None:
    return next(_faults(manifest), None)


def _faults(manifest: Manifest) -> Iterator[str]:
    """Each check takes the earlier ones for granted."""
    for name in manifest.files:
        if not _PLAIN_FILE_NAME.fullmatch(name):
            yield f"the file name {name!r} leaves the bundle's folder"
    for name in sorted(manifest.named_files() - manifest.files.keys()):
        yield f"the file {name!r} has no size and checksum"
    if not manifest.inputs or not manifest.encoders or "softmax" not in manifest.heads:
        yield "it needs inputs, an encoder and a 'softmax' head"
    if (kind := manifest.heads["softmax"].output.kind) not in TASK_OF_KIND:
        yield f"its output kind cannot be {kind[:60]!r}"
    if not all(map(_is_unicode, (*manifest.labels, *manifest.heads))):
        yield "a label or a method's name is not valid Unicode"
    yield from manifest.modality.faults()
    has_tokens = manifest.modality.lengths.most > 0
    for graph in manifest.graphs():
        yield from (f"{graph.file} {fault}" for fault in _graph_faults(graph, has_tokens))
    for name, head in manifest.heads.items():
        yield from (f"the head {name!r} {fault}" for fault in _head_faults(head, manifest))
    yield from _view_faults(manifest)
    if manifest.early_exit:
        yield from _exit_faults(manifest.early_exit, manifest)


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which cannot be encoded."""
    return text.encode(errors="replace").decode() == text


def _graph_faults(graph: Graph, has_tokens: bool) -> Iterator[str]:
    if not graph.outputs or graph.widest < 1 or (graph.per_token and not has_tokens):
        yield "has no output, or an impossible size"
    if isinstance(graph, HeadGraph):
        if not 1 <= graph.members <= MAX_SAMPLES:
            yield "has an impossible number of members"
        for noise in graph.noise:
            if not _is_possible(noise, has_tokens):
                yield f"has an impossible key, rate or shape for {noise.input!r}"


def _is_possible(noise: Noise, has_tokens: bool) -> bool:
    sizes = noise.sizes(tokens=1)
    return (
        _is_unicode(noise.key)
        and 0 <= noise.rate < 1
        and 0 <= noise.spare_tokens <= MOST_PADDING
        and (has_tokens or "tokens" not in noise.shape)
        and len(sizes) <= _MOST_AXES
        and min(sizes, default=1) >= 1
        and math.prod(sizes) <= MOST_VALUES
    )


def _view_faults(manifest: Manifest) -> Iterator[str]:
    encoder = manifest.encoders[0]
    offered = {item.name for item in manifest.inputs}
    offered.update(*(stage.outputs for stage in encoder.stages))
    offered.update(manifest.heads["softmax"].graphs[0].outputs[1:])
    for view, name in encoder.views.items():
        if name not in offered:
            yield f"nothing provides the view {view!r}"


def _head_faults(head: Head, manifest: Manifest) -> Iterator[str]:
    if not head.graphs:
        yield "has no graph"
    if head.output.kind not in manifest.task.kinds:
        yield f"gives {head.output.kind!r}, which is no output kind of its task"
    yield from manifest.task.faults(head.output, manifest.labels)
    if head.sampler == "members" and sum(graph.members for graph in head.graphs) < 2:
        yield "is an ensemble of fewer than two members"
    plain = manifest.heads["softmax"]
    for graph in head.graphs:
        if not 0 <= graph.encoder < len(manifest.encoders):
            yield "reads an encoder that is not there"
            continue
        offered = {item.name for item in manifest.inputs}
        earlier = plain.graphs[:1] if head is not plain and not graph.encoder else ()
        for stage in (*manifest.encoders[graph.encoder].stages, *earlier, graph):
            if not offered.issuperset(stage.inputs):
                yield f"needs {stage.file}, whose inputs nothing provides"
            offered.update(stage.outputs)
        if head.sampler in ("dropout", "normal") and not graph.noise:
            yield "has a sampler but nothing to sample"


def _exit_faults(plan: EarlyExit, manifest: Manifest) -> Iterator[str]:
    blocks = [-1, *(each.block for each in plan.exits), manifest.full_depth]
    in_order = all(low < high for low, high in itertools.pairwise(blocks))
    if len(plan.stages) != len(plan.exits) + 1 or not in_order:
        yield "its exits do not lie between its stages"
    if not 0 <= plan.dissent_weight <= _MOST_DISSENT_WEIGHT:
        yield "its weight of dissent is impossible"
    offered = {item.name for item in manifest.inputs}
    for stage, way_out in zip(plan.stages, plan.exits, strict=False):
        if (way_out.logits not in stage.outputs) if way_out.block == 0 else way_out.logits:
            yield "its student, and no other exit, must name its logits"
        needed = {way_out.margin, *way_out.head.inputs, *way_out.carried} - {*stage.outputs}
        if not offered.issuperset({*stage.inputs, *needed}):
            yield f"its exit after {stage.file} reads what nothing provides"
        if not all(0 <= axis < _MOST_AXES for axis in way_out.carried.values()):
            yield f"its exit after {stage.file} has an impossible batch axis"
        offered = set(way_out.carried)
    last, heads = plan.stages[-1], manifest.heads["softmax"].graphs
    needed = {name for graph in heads for name in graph.inputs} - {*last.outputs}
    if not offered.issuperset({*last.inputs, *needed}):
        yield f"its last stage, {last.file}, reads what nothing provides"
