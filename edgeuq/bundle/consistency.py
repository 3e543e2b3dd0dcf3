"""What must hold between the fields of a manifest, beyond each one's type."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from edgeuq.bundle.manifest import EarlyExit, Head, Manifest, NumberSettings, Output, TextSettings

_PLAIN_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")


def faults(manifest: Manifest) -> Iterator[str]:
    for name in manifest.files:
        if not _PLAIN_FILE_NAME.fullmatch(name):
            yield f"the file name {name!r} leaves the bundle's folder"
    for name in sorted(manifest.named_files() - manifest.files.keys()):
        yield f"the file {name!r} has no size and checksum"
    if not manifest.inputs or not manifest.encoders or "softmax" not in manifest.heads:
        yield "it needs inputs, an encoder and a 'softmax' head"
    for name, head in manifest.heads.items():
        yield from (f"the head {name!r} {fault}" for fault in _head_faults(head, manifest))
    if manifest.early_exit and manifest.encoders and "softmax" in manifest.heads:
        yield from _exit_faults(manifest.early_exit, manifest)
    yield from _input_faults(manifest)


def _head_faults(head: Head, manifest: Manifest) -> Iterator[str]:
    if not head.graphs or not all(graph.outputs for graph in head.graphs):
        yield "has no graph with an output"
    yield from _output_faults(head.output, len(manifest.labels))
    if head.sampler == "members" and sum(graph.members for graph in head.graphs) < 2:
        yield "is an ensemble of fewer than two members"
    plain = manifest.heads.get("softmax", head)
    for graph in head.graphs:
        if not 0 <= graph.encoder < len(manifest.encoders):
            yield "reads an encoder that is not there"
            continue
        offered = {item.name for item in manifest.inputs}
        earlier = plain.graphs[:1] if head is not plain and not graph.encoder else ()
        for stage in (*manifest.encoders[graph.encoder].stages, *earlier, graph):
            if not offered.issuperset(stage.inputs) or stage.widest < 1:
                yield f"needs {stage.file}, whose inputs nothing provides"
            offered.update(stage.outputs)
        if graph.members < 1:
            yield "has a graph without members"
        if head.sampler in ("dropout", "normal") and not graph.noise:
            yield "has a sampler but nothing to sample"
        for noise in graph.noise:
            sizes = [size for size in noise.shape if isinstance(size, int)]
            if not 0 <= noise.rate < 1 or min(sizes, default=1) < 1 or math.prod(sizes) > 2**30:
                yield f"has an impossible rate or shape for {noise.input!r}"


def _output_faults(output: Output, labels: int) -> Iterator[str]:
    widths = {"value": 1, "gaussian": 2, "quantiles": len(output.levels)}
    if output.kind not in widths:
        if labels < 2:
            yield f"gives {output.kind}, but there are no labels"
        elif output.width != labels:
            yield "does not have one output per label"
    elif labels or output.width != widths[output.kind] or output.target_std <= 0:
        yield f"has labels, a width or a target scale that {output.kind} cannot have"
    if output.kind == "quantiles" and not are_levels(output.levels):
        yield "has quantile levels that do not ascend through 0.5, between 0 and 1"


def are_levels(levels: Sequence[float]) -> bool:
    ascending = len(levels) > 1 and all(low < high for low, high in itertools.pairwise(levels))
    return ascending and 0 < levels[0] < 0.5 < levels[-1] < 1


def _exit_faults(plan: EarlyExit, manifest: Manifest) -> Iterator[str]:
    blocks = [0, *(each.block for each in plan.exits), len(manifest.encoders[0].block_outputs)]
    in_order = all(low < high for low, high in itertools.pairwise(blocks))
    if len(plan.stages) != len(plan.exits) + 1 or not in_order:
        yield "its exits do not lie between its stages"
        return
    offered = {item.name for item in manifest.inputs}
    for stage, way_out in zip(plan.stages, plan.exits, strict=False):
        needed = {way_out.margin, *way_out.head.inputs, *way_out.carried} - {*stage.outputs}
        if not offered.issuperset({*stage.inputs, *needed}) or way_out.head.widest < 1:
            yield f"its exit after {stage.file} reads what nothing provides"
        offered = set(way_out.carried)
    last, heads = plan.stages[-1], manifest.heads["softmax"].graphs
    needed = {name for graph in heads for name in graph.inputs} - {*last.outputs}
    if not offered.issuperset({*last.inputs, *needed}):
        yield f"its last stage, {last.file}, reads what nothing provides"


def _input_faults(manifest: Manifest) -> Iterator[str]:
    settings = manifest.preprocess
    is_text = isinstance(settings, TextSettings)
    for item in manifest.inputs:
        sizes = [size for size in item.shape[1:] if isinstance(size, int) and size > 0]
        fixed = len(sizes) == len(item.shape) - 1
        if item.shape[:1] != ("batch",) or (item.role == "values") == is_text:
            yield f"the input {item.name!r} does not suit {settings.kind} rows"
        elif not is_text and not fixed:
            yield f"the input {item.name!r} has no fixed shape"
    if isinstance(settings, TextSettings) and not (
        1 <= settings.min_tokens <= settings.max_tokens < 2**31 and 0 <= settings.pad_id < 2**31
    ):
        yield "its token limits or its padding id are impossible"
    if isinstance(settings, NumberSettings):
        width = manifest.row_width
        lengths = {len(settings.features), len(settings.mean), len(settings.std)}
        if not lengths <= {0, width} or len(settings.mean) != len(settings.std):
            yield f"its feature names and scaling do not cover its {width} inputs"
        if 0 in settings.std:
            yield "it scales a feature by 0"
