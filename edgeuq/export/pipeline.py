"""The export, step by step: load, trace, split, check, and only then write."""

import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch

from edgeuq.bundle import SUFFIX, Bundle, Manifest, NumberSettings, Precision, staged_bundle
from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.export.assemble import finish_bundle, write_bundle
from edgeuq.export.convert import Converted, convert, reduce_precision
from edgeuq.export.ensemble import check_newest_member, join_members
from edgeuq.export.inputs import plan_inputs
from edgeuq.export.model import Feed, SourceModel, WantedOutput
from edgeuq.export.onnx_model import OnnxModel
from edgeuq.export.output_plan import output_width, plan_output, regression_width
from edgeuq.export.precision import judge_precision
from edgeuq.export.preprocess_file import PreprocessArgument, read_declared
from edgeuq.export.selection import SamplingChoice
from edgeuq.export.sources import Source, load_source
from edgeuq.export.sources.libraries import quiet
from edgeuq.export.torch_model import TorchModel
from edgeuq.export.verify import mask_parity_error, parity_error
from edgeuq.runtime.engine import Engine
from edgeuq.tables import ReadOptions

PathArgument = str | os.PathLike[str]
Model = PathArgument | torch.nn.Module
OnProgress = Callable[[str, float | None], None]

_MODEL_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".safetensors", ".onnx", ".ts", ".pkl")


@dataclass(frozen=True)
class ExportResult:
    path: Path
    parity_error: float  # the largest difference from the source, with dropout off
    sampled: tuple[str, ...]  # the dropout sites that `mc` samples
    frozen: dict[str, str]  # every other site, with the reason
    choices: tuple[SamplingChoice, ...]


def export(
    source: Model | Sequence[Model],
    output: PathArgument | None = None,
    *,
    force: bool = False,
    sample: str = "head",
    add_dropout: float | None = None,
    precision: Precision = "fp32",
    code: PathArgument | None = None,
    model: str | None = None,
    trust_pickle: bool = False,
    example: Any = None,
    tokenizer: PathArgument | None = None,
    preprocess: PreprocessArgument = None,
    labels: Sequence[str] | None = None,
    output_kind: str | None = None,
    model_output: str | int | None = None,
    reading: ReadOptions | None = None,
    on_progress: OnProgress = lambda step, fraction: None,
) -> ExportResult:
    """Write a bundle for a live module, a file, a folder or a hub id; several make an ensemble.

    Each argument is the flag of `edgeuq export` with the same name. `example` may also be
    tensors or a list of rows, and `preprocess` a dict. A live module comes back unchanged.
    """
    _check_options(precision, add_dropout)
    named = () if model_output is None else str(model_output).split(",")
    wanted = WantedOutput(tuple(name.strip() for name in named), regression_width(output_kind))
    declared = read_declared(preprocess)
    tokenizer_name = None if tokenizer is None else os.fspath(tokenizer)
    sources = (
        list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    )
    if not sources:
        raise EdgeuqError("There is no model to export. Give one, or several for an ensemble.")
    target = Path(output) if output is not None else Path(_default_name(sources))
    notes: list[str] = []
    choices: list[SamplingChoice] = []

    def export_member(member: Model, folder: Path, scratch: Path, show: OnProgress) -> Bundle:
        show("Loading the model", None)
        code_file = None if code is None else Path(code)
        loaded = load_source(member, code=code_file, model=model, trust_pickle=trust_pickle)
        runnable = _runnable(loaded, wanted, scratch)
        inputs, rows = plan_inputs(
            runnable, loaded, declared, tokenizer_name, example, reading or ReadOptions()
        )
        trial = inputs.generate(4, 12, 0)
        seen = runnable.run(trial.feed)
        seen = seen.reshape(trial.rows, output_width(seen, trial.rows))

        show("Tracing", None)
        converted = convert(
            runnable,
            {"name": loaded.description, "form": loaded.form},
            inputs,
            lambda graph, shapes: plan_output(
                graph, shapes, seen, output_kind, labels, loaded.config, declared
            ),
            sample,
            add_dropout,
            scratch,
        )

        show("Checking against the source", None)
        full_folder = folder if precision == "fp32" else Path(tempfile.mkdtemp(dir=scratch))
        engine = write_bundle(
            full_folder, converted.model, converted.shapes, converted.blueprint, "fp32"
        )
        checks = _verify(engine, runnable.run, converted)
        if precision != "fp32":
            step = f"Comparing {precision} with fp32"
            show(step, None)
            shapes = reduce_precision(converted, precision, scratch)
            full = engine
            engine = write_bundle(folder, converted.model, shapes, converted.blueprint, precision)
            checks |= judge_precision(full, engine, inputs, rows, lambda done: show(step, done))
        notes.extend(runnable.notes)
        choices[:] = choices or converted.choices
        return finish_bundle(engine, inputs, checks)

    with (
        staged_bundle(target, force=force) as staging,
        tempfile.TemporaryDirectory(dir=staging, ignore_cleanup_errors=True) as scratch,
        quiet(),
    ):
        if len(sources) == 1:
            manifest = export_member(sources[0], staging, Path(scratch), on_progress).manifest
        else:
            members: list[Bundle] = []
            for number, member in enumerate(sources, 1):
                folder, own_scratch = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
                show = partial(_show_member, on_progress, f"Member {number} of {len(sources)}")
                members.append(export_member(member, folder, own_scratch, show))
                check_newest_member(members)
            manifest = join_members(members, staging).manifest

    for note in dict.fromkeys((*notes, *_notes(manifest, add_dropout))):
        warnings.warn(note, EdgeuqWarning, stacklevel=2)
    sites = manifest.encoders[0].sites
    return ExportResult(
        path=target,
        parity_error=manifest.checks["parity_error"],
        sampled=tuple(site.name for site in sites if site.frozen is None),
        frozen={site.name: site.frozen for site in sites if site.frozen is not None},
        choices=tuple(choices),
    )


def _show_member(on_progress: OnProgress, member: str, step: str, fraction: float | None) -> None:
    on_progress(f"{member}: {step}", fraction)


def _check_options(precision: str, add_dropout: float | None) -> None:
    if precision not in get_args(Precision):
        raise EdgeuqError(f"Unknown precision {precision!r}. Use fp32, fp16 or int8.")
    if add_dropout is not None and not 0 < add_dropout < 1:
        raise EdgeuqError(f"--add-dropout must lie above 0 and below 1, not {add_dropout}.")


def _default_name(sources: Sequence[Model]) -> str:
    source, *others = sources
    if others:
        return "ensemble" + SUFFIX
    if isinstance(source, torch.nn.Module):
        return type(source).__name__.lower() + SUFFIX
    path = Path(os.path.abspath(source))  # noqa: PTH100 (a link keeps its own name)
    return (path.stem if path.suffix in _MODEL_SUFFIXES else path.name) + SUFFIX


def _runnable(source: Source, wanted: WantedOutput, scratch: Path) -> SourceModel:
    if source.onnx_path is not None:
        return OnnxModel(source.onnx_path, wanted, scratch)
    assert source.module is not None
    return TorchModel(source.module, wanted, source.original)


def _verify(
    engine: Engine, reference: Callable[[Feed], Any], converted: Converted
) -> dict[str, float]:
    inputs, outputs = converted.blueprint.inputs, converted.blueprint.outputs
    checks = {"parity_error": parity_error(engine, reference, inputs, outputs)}
    if converted.blueprint.sampled:
        checks["mask_parity_error"] = mask_parity_error(
            engine, converted.masked_reference, inputs, outputs, converted.batch_axes
        )
    return checks


def _notes(manifest: Manifest, add_dropout: float | None) -> Iterator[str]:
    if manifest.heads.keys() == {"softmax"}:
        yield (
            "The model has no dropout to sample, so --method mc is not available. "
            "Add another method with `edgeuq fit`, or export with --add-dropout RATE."
        )
    if add_dropout is not None:
        yield (
            "The model was not trained with the added dropout, so its samples may say little. "
            "`edgeuq bench` shows whether they beat softmax."
        )
    if isinstance(manifest.preprocess, NumberSettings) and not manifest.preprocess.mean:
        yield (
            "No scaling is stored, so rows reach the model as they are. If it was trained on "
            "standardised columns, give their mean and std with --preprocess."
        )
    if manifest.checks.get("precision_real") == 0:
        yield (
            f"{manifest.precision} was judged on generated inputs, which is weak evidence. "
            "Add --example with real rows."
        )
