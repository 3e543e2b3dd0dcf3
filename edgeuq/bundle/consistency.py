"""What must hold between the fields of a manifest, beyond each one's type."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence

from edgeuq.bundle.manifest import (
    EarlyExit,
    Graph,
    Head,
    HeadGraph,
    ImageSettings,
    Manifest,
    Noise,
    NumberSettings,
    Output,
    TextSettings,
)
from edgeuq.limits import MAX_SAMPLES

_PLAIN_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")
_RESAMPLING_FILTERS = ("nearest", "bilinear", "bicubic", "lanczos", "box", "hamming")
# Far above any real model's. They keep a damaged number from filling the memory.
_MOST_VALUES = 2**26  # in one row of an input, or in one draw of noise
_MOST_AXES = 16
_MOST_PADDING = 2**16  # in tokens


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
    if not all(map(_is_unicode, (*manifest.labels, *manifest.heads))):
        yield "a label or a method's name is not valid Unicode"
    is_text = isinstance(manifest.preprocess, TextSettings)
    for graph in manifest.graphs():
        yield from (f"{graph.file} {fault}" for fault in _graph_faults(graph, is_text))
    for name, head in manifest.heads.items():
        yield from (f"the head {name!r} {fault}" for fault in _head_faults(head, manifest))
    yield from _view_faults(manifest)
    if manifest.early_exit:
        yield from _exit_faults(manifest.early_exit, manifest)
    yield from _input_faults(manifest)


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which cannot be encoded."""
    return text.encode(errors="replace").decode() == text


def _graph_faults(graph: Graph, is_text: bool) -> Iterator[str]:
    if not graph.outputs or graph.widest < 1 or (graph.per_token and not is_text):
        yield "has no output, or an impossible size"
    if isinstance(graph, HeadGraph):
        if not 1 <= graph.members <= MAX_SAMPLES:
            yield "has an impossible number of members"
        for noise in graph.noise:
            if not _is_possible(noise, is_text):
                yield f"has an impossible key, rate or shape for {noise.input!r}"


def _is_possible(noise: Noise, is_text: bool) -> bool:
    sizes = noise.sizes(tokens=1)
    return (
        _is_unicode(noise.key)
        and 0 <= noise.rate < 1
        and 0 <= noise.spare_tokens <= _MOST_PADDING
        and (is_text or "tokens" not in noise.shape)
        and len(sizes) <= _MOST_AXES
        and min(sizes, default=1) >= 1
        and math.prod(sizes) <= _MOST_VALUES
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
    yield from _output_faults(head.output, len(manifest.labels))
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
    offered = {item.name for item in manifest.inputs}
    for stage, way_out in zip(plan.stages, plan.exits, strict=False):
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


def _input_faults(manifest: Manifest) -> Iterator[str]:
    settings = manifest.preprocess
    is_text = isinstance(settings, TextSettings)
    for item in manifest.inputs:
        sizes = [size for size in item.shape[1:] if isinstance(size, int) and size > 0]
        fixed = len(sizes) == len(item.shape) - 1
        if item.shape[:1] != ("batch",) or (item.role == "values") == is_text:
            yield f"the input {item.name!r} does not suit {settings.kind} rows"
        elif not is_text and not (fixed and math.prod(sizes) <= _MOST_VALUES):
            yield f"the input {item.name!r} has no fixed shape of a possible size"
    if isinstance(settings, TextSettings):
        yield from _text_faults(settings)
    elif isinstance(settings, NumberSettings):
        yield from _number_faults(settings, manifest.row_width)
    else:
        yield from _image_faults(settings, manifest)


def _text_faults(settings: TextSettings) -> Iterator[str]:
    in_order = 1 <= settings.min_tokens <= settings.max_tokens < 2**31
    if not in_order or settings.min_tokens > _MOST_PADDING or not 0 <= settings.pad_id < 2**31:
        yield "its token limits or its padding id are impossible"


def _number_faults(settings: NumberSettings, width: int) -> Iterator[str]:
    lengths = {len(settings.features), len(settings.mean), len(settings.std)}
    if not lengths <= {0, width} or len(settings.mean) != len(settings.std):
        yield f"its feature names and scaling do not cover its {width} inputs"
    if 0 in settings.std:
        yield "it scales a feature by 0"


def _image_faults(settings: ImageSettings, manifest: Manifest) -> Iterator[str]:
    if settings.channels not in (1, 3) or settings.resample not in _RESAMPLING_FILTERS:
        yield "its images have unknown channels or an unknown filter"
    sizes = [*settings.size, *(settings.resize_to or ())]
    sizes += [] if settings.resize_shortest is None else [settings.resize_shortest]
    values = settings.channels * math.prod(settings.size)
    if min(sizes) < 1 or len(manifest.inputs) != 1 or values != manifest.row_width:
        yield "its image size does not suit its input"
    if not {len(settings.mean), len(settings.std)} <= {1, settings.channels} or 0 in settings.std:
        yield "its scaling does not suit its images"
