"""Writing a prepared graph into a folder as a bundle."""

import dataclasses
import importlib.metadata
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Encoder, Head, Manifest, Precision, Site, seal
from edgeuq.export.assumptions import Assumption, as_source_entry
from edgeuq.export.modalities.plan import InputPlan
from edgeuq.export.parity import run_bundle
from edgeuq.export.tasks.plan import OutputPlan
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.split import ENCODER_FILE, split
from edgeuq.graph.storage import save_graph
from edgeuq.runtime.devices.discovery import find_device, onnxruntime
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import training_part
from edgeuq.runtime.loader import EXPECTED
from edgeuq.version import VERSION

_SELF_CHECK_FILE = "self-check.npz"
_TOOLS = ("torch", "transformers", "tokenizers", "onnx", "onnxscript")


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    """All that a bundle says of its model, apart from the graphs themselves."""

    source: dict[str, str]
    source_assumed: tuple[Assumption, ...]
    inputs: InputPlan
    outputs: OutputPlan
    sites: Sequence[Site]
    views: dict[str, str]
    block_outputs: tuple[str, ...]

    @property
    def assumed(self) -> tuple[Assumption, ...]:
        return (*self.source_assumed, *self.inputs.assumed, *self.outputs.assumed)

    @property
    def sampled(self) -> list[str]:
        return [site.name for site in self.sites if site.frozen is None]


def write_bundle(
    folder: Path, model: ir.Model, shapes: Shapes, blueprint: Blueprint, precision: Precision
) -> Engine:
    """Returns the bundle opened on the CPU, to be checked."""
    parts = split(model, blueprint.sampled, shapes)
    for file, part in parts.models.items():
        in_blocks = bool(blueprint.block_outputs) and file == ENCODER_FILE
        save_graph(part, folder / file, shared=in_blocks)  # with the stages of early exit
    for file, content in blueprint.inputs.files.items():
        (folder / file).write_bytes(content)
    output = blueprint.outputs.output
    heads = {"softmax": Head(sampler="none", output=output, graphs=(parts.head,))}
    if parts.head.noise:
        heads["mc"] = Head(sampler="dropout", output=output, graphs=(parts.head,))
    encoder = Encoder(
        stages=parts.stages,
        sites=tuple(blueprint.sites),
        block_outputs=blueprint.block_outputs,
        views=blueprint.views,
    )
    manifest = Manifest(
        precision=precision,
        labels=blueprint.outputs.labels,
        inputs=blueprint.inputs.inputs,
        preprocess=blueprint.inputs.settings,
        encoders=(encoder,),
        heads=heads,
        source=blueprint.source | as_source_entry(blueprint.assumed),
        tools=_tool_versions(),
    )
    return Engine(seal(folder, manifest), find_device("cpu"))


def finish_bundle(
    engine: Engine, inputs: InputPlan, checks: dict[str, float], taught: Array | None = None
) -> Bundle:
    """Store what the checks measured, and outputs for the device to check itself against.

    `taught` are the hashes of any rows that the export trained on.
    """
    # Made-up rows, never the user's: a bundle is passed around.
    probe = dataclasses.replace(inputs, example=None).generate(1, 16, 40)
    stored = {**probe.feed, EXPECTED: run_bundle(engine, probe)[:, 0]}
    usable = bool(np.isfinite(stored[EXPECTED]).all())
    bundle = engine.bundle
    if usable:
        np.savez_compressed(bundle.folder / _SELF_CHECK_FILE, allow_pickle=False, **stored)
    self_check = _SELF_CHECK_FILE if usable else None
    packed = [] if taught is None else [training_part(taught, "shrink")]
    for part, content in packed:
        (bundle.folder / part.file).write_bytes(content)
    parts = tuple(part for part, _ in packed)
    manifest = dataclasses.replace(
        bundle.manifest, checks=checks, self_check=self_check, parts=parts
    )
    return seal(bundle.folder, manifest)


def _tool_versions() -> dict[str, str]:
    return {
        "edgeuq": VERSION,
        "python": platform.python_version(),
        "onnxruntime": onnxruntime().__version__,
        **{name: importlib.metadata.version(name) for name in _TOOLS},
    }
