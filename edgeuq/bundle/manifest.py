"""What a bundle holds, and what must hold between its fields.

These classes are the stored format, which docs/dev/bundle-format.md describes.
"""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from edgeuq.limits import MAX_SAMPLES
from edgeuq.modalities import MODALITIES, Modality, Preprocess
from edgeuq.modalities.modality import MOST_PADDING, MOST_VALUES, ModelInput
from edgeuq.modalities.tabular import NumberSettings
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.values import are_feature_names
from edgeuq.modalities.tensors import row_width
from edgeuq.tasks import OUTPUT_KINDS, TASK_OF_KIND, Task
from edgeuq.uncertainty.samplers import Noise
from edgeuq.uncertainty.summary import Output
from edgeuq.version import FORMAT_VERSION

FORMAT = "edgeuq-bundle"
# A small model's first encoder and exported head again, as one graph. Only `files` lists it.
WHOLE_FILE = "whole.onnx"

Precision = Literal["fp32", "fp16", "int8"]
SamplerName = Literal["none", "dropout", "normal", "members"]

_PLAIN_FILE_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}")
_MOST_AXES = 16  # far above any real model's
_MOST_DISSENT_WEIGHT = 10


@dataclass(frozen=True, kw_only=True)
class Site:
    """One call of dropout in the source model."""

    name: str
    rate: float
    frozen: str | None = None  # why it is not sampled


@dataclass(frozen=True, kw_only=True)
class Graph:
    """An ONNX file, with what the runtime needs to size its batches and threads."""

    file: str
    inputs: tuple[str, ...]  # model inputs, or outputs of an earlier stage
    outputs: tuple[str, ...]
    widest: int  # values in its largest tensor, for one row
    per_token: bool = False  # whether its tensors grow with the text
    work: float = 1.0  # its share of the arithmetic of one pass through the model


@dataclass(frozen=True, kw_only=True)
class Encoder:
    stages: tuple[Graph, ...]
    sites: tuple[Site, ...] = ()
    block_outputs: tuple[str, ...] = ()  # of every repeated block, where a stage can end
    # [batch, width] outputs that fitted parts read: "last" is the input of the last linear
    # layer and "middle" is a middle block's output, averaged over tokens.
    views: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class HeadGraph(Graph):
    """Its first output is [batch, draws, outputs]; any others are views.

    A fitted head may also read the outputs of the `softmax` head, with dropout off.
    """

    encoder: int = 0
    noise: tuple[Noise, ...] = ()
    members: int = 1  # how many of an ensemble's members it computes, as its draws


@dataclass(frozen=True, kw_only=True)
class Head:
    sampler: SamplerName
    output: Output
    graphs: tuple[HeadGraph, ...]  # several for an ensemble of whole models

    def measures(self, calibrated: bool = False) -> tuple[str, ...]:
        """By field name; the default comes first."""
        kind = OUTPUT_KINDS[self.output.kind]
        return kind.measures(self.output, self.sampler != "none", calibrated)


@dataclass(frozen=True, kw_only=True)
class Exit:
    """The way out at the end of a stage."""

    block: int  # how many blocks lie before it; 0 for the student
    margin: str  # an output of the stage: how far each row's top logit leads, with dropout off
    head: HeadGraph  # for the rows that leave
    carried: dict[str, int]  # what the other rows take along, with each value's batch axis
    logits: str = ""  # the student's, as an output of its stage


@dataclass(frozen=True, kw_only=True)
class EarlyExit:
    """The first encoder again, in stages that read their weights from its file."""

    stages: tuple[Graph, ...]
    exits: tuple[Exit, ...]  # one after each stage but the last
    threshold: float  # a row leaves where its margin reaches this
    agreement: float  # with the full model, as the threshold was set for
    # A later answer's logits shrink by exp(-weight), where the student wholly dissents from it.
    dissent_weight: float = 0.0

    @property
    def student(self) -> Exit | None:
        return next((each for each in self.exits if each.logits), None)


@dataclass(frozen=True, kw_only=True)
class Part:
    """Something fitted after the export, in a file named by its content."""

    kind: str
    file: str
    fitted_to: dict[str, Any]
    format_version: int = FORMAT_VERSION  # of its file
    made: str = ""  # the day of a calibration, in UTC


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The options that a user settled on. Each field is the flag with the same name."""

    method: str = "softmax"
    k: int = 20
    seed: int = 0
    dropout_rate: float | None = None
    early_exit: bool = False
    measure: str | None = None
    coverage: float | None = None
    keep_top: bool = False
    max_error: float | None = None
    max_miss: dict[str, float] | None = None
    max_novelty: float | None = None
    max_width: float | dict[str, float] | None = None
    top_classes: int | None = None
    hop: float | None = None
    # These shape the promise too, so the next calibration starts from them.
    calibrator: str = "auto"
    sets: str = "lac"
    per_class: bool = False


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = FORMAT
    format_version: int = FORMAT_VERSION  # in which it was stored
    precision: Precision = "fp32"
    labels: tuple[str, ...]  # for regression, empty or the names of several targets
    inputs: tuple[ModelInput, ...]
    preprocess: Preprocess
    columns: tuple[str, ...] = ()  # the features' names, where only a fit has shown them
    encoders: tuple[Encoder, ...]
    heads: dict[str, Head]  # by method name
    early_exit: EarlyExit | None = None
    parts: tuple[Part, ...] = ()
    policy: Policy | None = None
    fastest_on: str = ""  # the device that `build` found fastest, which `auto` tries first
    self_check: str | None = None  # an .npz of inputs, with the outputs they gave at export
    source: dict[str, str] = field(default_factory=dict)
    tools: dict[str, str] = field(default_factory=dict)
    checks: dict[str, float] = field(default_factory=dict)  # what the export measured
    files: dict[str, StoredFile] = field(default_factory=dict)

    @property
    def settings(self) -> Preprocess:
        """`preprocess`, with the names of any columns that have been seen since."""
        if self.columns and isinstance(self.preprocess, NumberSettings):
            return replace(self.preprocess, features=self.columns)
        return self.preprocess

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.preprocess.kind](self.settings, self.inputs)

    def with_columns(self, names: tuple[str, ...]) -> "Manifest":
        """The first names that it sees are the ones that it keeps."""
        is_unnamed = isinstance(self.settings, NumberSettings) and not (
            self.settings.features or self.settings.channels
        )
        if is_unnamed and are_feature_names(names, row_width(self.inputs)):
            return replace(self, columns=names)
        return self

    @property
    def task(self) -> Task:
        return TASK_OF_KIND[self.heads["softmax"].output.kind]

    @property
    def listed_labels(self) -> tuple[str, ...]:
        """The labels that may each have a column; none where a row has exactly one answer."""
        return self.labels if self.task.lists_labels else self.targets

    @property
    def targets(self) -> tuple[str, ...]:
        """Their names, for a model that predicts several numbers."""
        return self.labels if self.task.why_not_defer else ()

    @property
    def table(self) -> NumberReader | None:
        """How its rows are read, if they may hold categories or gaps."""
        reader = self.modality.reader
        return reader if isinstance(reader, NumberReader) and reader.cells else None

    @property
    def full_depth(self) -> int:
        """The `exit` of a row that takes none: its blocks, or 1 for a model without any."""
        return max(len(self.encoders[0].block_outputs), 1)

    def graphs(self) -> list[Graph]:
        graphs = [stage for encoder in self.encoders for stage in encoder.stages]
        graphs += [graph for head in self.heads.values() for graph in head.graphs]
        if self.early_exit:
            graphs += [*self.early_exit.stages, *(each.head for each in self.early_exit.exits)]
        return graphs

    def named_files(self) -> set[str]:
        """The files that its fields name. `files` also lists the weights that those refer to."""
        names = {graph.file for graph in self.graphs()} | {part.file for part in self.parts}
        names.update(self.modality.files.values())
        if self.self_check is not None:
            names.add(self.self_check)
        return names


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
    if manifest.policy and manifest.policy.method not in manifest.heads:
        yield "its policy names a method that it does not have"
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
