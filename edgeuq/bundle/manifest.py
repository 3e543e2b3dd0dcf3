"""What a bundle holds. These classes are the stored format; docs/bundle-format.md describes it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from edgeuq.modalities import MODALITIES, Modality, Preprocess
from edgeuq.modalities.modality import ModelInput
from edgeuq.tasks import OUTPUT_KINDS, TASK_OF_KIND, Task
from edgeuq.uncertainty.samplers import Noise
from edgeuq.uncertainty.summary import Output
from edgeuq.version import FORMAT_VERSION

FORMAT = "edgeuq-bundle"
# A small model's first encoder and exported head again, as one graph. Only `files` lists it.
WHOLE_FILE = "whole.onnx"

Precision = Literal["fp32", "fp16", "int8"]
SamplerName = Literal["none", "dropout", "normal", "members"]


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


@dataclass(frozen=True, kw_only=True)
class StoredFile:
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = FORMAT
    format_version: int = FORMAT_VERSION  # in which it was stored
    precision: Precision = "fp32"
    labels: tuple[str, ...]  # empty for regression
    inputs: tuple[ModelInput, ...]
    preprocess: Preprocess
    encoders: tuple[Encoder, ...]
    heads: dict[str, Head]  # by method name
    early_exit: EarlyExit | None = None
    parts: tuple[Part, ...] = ()
    self_check: str | None = None  # an .npz of inputs, with the outputs they gave at export
    source: dict[str, str] = field(default_factory=dict)
    tools: dict[str, str] = field(default_factory=dict)
    checks: dict[str, float] = field(default_factory=dict)  # what the export measured
    files: dict[str, StoredFile] = field(default_factory=dict)

    @property
    def modality(self) -> Modality:
        return MODALITIES[self.preprocess.kind](self.preprocess, self.inputs)

    @property
    def task(self) -> Task:
        return TASK_OF_KIND[self.heads["softmax"].output.kind]

    @property
    def listed_labels(self) -> tuple[str, ...]:
        """The labels of which a row may have any number; none where it has exactly one."""
        return self.labels if self.task.lists_labels else ()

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
