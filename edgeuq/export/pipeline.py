"""From a user's arguments to a bundle that appears whole, of one model or of several."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, get_args

import torch

from edgeuq.bundle import SUFFIX, Manifest, Precision, staged_bundle
from edgeuq.errors import OptionError, warn
from edgeuq.export.ensemble import check_newest_member, join_members
from edgeuq.export.modalities import INPUT_EXPORTS
from edgeuq.export.one_model import ExportedModel, ExportOptions, export_model
from edgeuq.export.preprocess_file import PreprocessArgument, read_declared
from edgeuq.export.site_selection import SamplingChoice
from edgeuq.export.sources import Model
from edgeuq.export.sources.estimators import is_estimator
from edgeuq.export.sources.files import model_name
from edgeuq.export.sources.libraries import quiet
from edgeuq.export.sources.vision import TORCHVISION
from edgeuq.export.tasks import export_of_kind
from edgeuq.export.tracing.source_model import WantedOutput
from edgeuq.runtime.inputs import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.options import check_share

PathArgument = str | os.PathLike[str]


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and what its check measured."""

    path: Path  # the bundle's folder
    parity_error: float  # the largest difference from the source, with dropout off
    sampled: tuple[str, ...]  # the dropout sites that `mc` samples
    frozen: dict[str, str]  # every other site, with the reason
    choices: tuple[SamplingChoice, ...]  # what each value of `sample` would cost
    assumed: tuple[str, ...] = ()  # each guess that it made, with the argument that changes it
    compared_rows: int = 0  # of `example`, with the results of a fitted estimator's library
    rounded_rows: int = 0  # how many of those differ by more than 1e-5
    speed_up: float | None = None  # with `shrink`: of one row here, with both models in fp32
    agreement: float | None = None  # and the share of held-out rows that keep their labels


def export(
    source: Model | Sequence[Model],
    output: PathArgument | None = None,
    *,
    force: bool = False,
    sample: str | Sequence[str] = "head",
    add_dropout: float | None = None,
    precision: Precision = "fp32",
    shrink: float | None = None,
    seed: int = 0,
    code: PathArgument | None = None,
    model: str | None = None,
    weights: str | None = None,
    trust_pickle: bool = False,
    example: Any = None,
    tokenizer: PathArgument | None = None,
    preprocess: PreprocessArgument = None,
    labels: str | Sequence[str] | None = None,
    output_kind: str | None = None,
    model_output: str | int | Sequence[str | int] | None = None,
    reading: ReadOptions | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> ExportResult:
    """Write a bundle for a live model, a file, a folder or a hub id; several make an ensemble.

    Each argument is the flag of `edgeuq export` with the same name. `example` may also be
    tensors or a list of rows, and `preprocess` a dict. Where a flag takes names with commas
    between them, as `--labels` does, the argument also takes a list. A live module comes back
    unchanged. A fitted model of scikit-learn, XGBoost, LightGBM or CatBoost needs a data frame or
    an array as `example`, and the `trees` extra. A bundle that
    does not match its source is not written.
    """
    sources = _sources(source)
    if precision not in get_args(Precision):
        raise OptionError(f"Unknown precision {precision!r}. Use fp32, fp16 or int8.")
    if add_dropout is not None:
        check_share("--add-dropout", add_dropout)
    if shrink is not None:
        _check_shrink(shrink, seed, example)
    options = ExportOptions(
        shrink=None if shrink is None else float(shrink),
        seed=seed,
        sample=",".join(_names(sample)),
        add_dropout=None if add_dropout is None else float(add_dropout),
        precision=precision,
        code=None if code is None else Path(code),
        model=model,
        weights=weights,
        trust_pickle=trust_pickle,
        example=example,
        tokenizer=None if tokenizer is None else os.fspath(tokenizer),
        declared=read_declared(preprocess, [each.keys for each in INPUT_EXPORTS.values()]),
        labels=None if labels is None else _names(labels),
        output_kind=output_kind,
        wanted=WantedOutput(
            () if model_output is None else _names(model_output),
            0 if output_kind is None else export_of_kind(output_kind).columns(output_kind),
        ),
        reading=reading or ReadOptions(),
    )
    target = Path(output) if output is not None else default_output(sources)

    with (
        quiet(),
        staged_bundle(target, force=force) as staging,
        tempfile.TemporaryDirectory(dir=staging, ignore_cleanup_errors=True) as scratch,
    ):
        if len(sources) == 1:
            members = [export_model(sources[0], options, staging, Path(scratch), on_progress)]
            manifest = members[0].bundle.manifest
        else:
            members = _export_members(sources, options, Path(scratch), on_progress)
            manifest = join_members([member.bundle for member in members], staging).manifest

    notes = [note for member in members for note in member.notes]
    for note in dict.fromkeys((*notes, *_notes(manifest, add_dropout))):
        warn(note)
    sites = manifest.encoders[0].sites
    return ExportResult(
        path=target,
        parity_error=manifest.checks["parity_error"],
        sampled=tuple(site.name for site in sites if site.frozen is None),
        frozen={site.name: site.frozen for site in sites if site.frozen is not None},
        choices=tuple(members[0].choices),
        assumed=tuple(dict.fromkeys(str(a) for member in members for a in member.assumed)),
        compared_rows=int(manifest.checks.get("compared_rows", 0)),
        rounded_rows=int(manifest.checks.get("rounded_rows", 0)),
        speed_up=members[0].speed_up,
        agreement=manifest.checks.get("shrink_agreement"),
    )


def _sources(source: Any) -> list[Model]:
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise OptionError("There is no model to export. Give one, or several for an ensemble.")
    for each in sources:
        if not isinstance(each, str | os.PathLike | torch.nn.Module) and not is_estimator(each):
            raise OptionError(
                f"Cannot export this {type(each).__name__}. Give an nn.Module, a path or a hub id, "
                "or a fitted model of scikit-learn, XGBoost, LightGBM or CatBoost; load a "
                "state_dict into its module first."
            )
    return sources


def _check_shrink(factor: float, seed: int, example: Any) -> None:
    if not (isinstance(factor, Real) and 1 < factor < math.inf):
        raise OptionError(
            f"{option('--shrink')} takes a number above 1, such as 3, not {factor!r}."
        )
    if not (isinstance(seed, Integral) and 0 <= seed < 2**63):
        raise OptionError(f"{option('--seed')} must be a whole number from 0 up, not {seed!r}.")
    if example is None:
        raise OptionError(
            f"{option('--shrink')} learns from rows like those that the model knows, which need no "
            f"labels. Add {option('--example')} with its training rows."
        )


def _names(given: Any) -> tuple[str, ...]:
    """From `A,B` as a flag takes it, from a list, or from one position."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(str, given))
    return tuple(name.strip() for name in str(given).split(","))


def _export_members(
    sources: Sequence[Model], options: ExportOptions, scratch: Path, on_progress: ShowStep
) -> list[ExportedModel]:
    members: list[ExportedModel] = []
    for number, source in enumerate(sources, 1):
        folder, own_scratch = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2))
        show = partial(_show_member, on_progress, f"Member {number} of {len(sources)}")
        members.append(export_model(source, options, folder, own_scratch, show))
        check_newest_member([member.bundle for member in members])
    return members


def _show_member(on_progress: ShowStep, member: str, step: str, fraction: float | None) -> None:
    on_progress(f"{member}: {step}", fraction)


def default_output(source: Any) -> Path:
    source, *others = _sources(source)
    if others or not isinstance(source, str | os.PathLike):
        return Path(("ensemble" if others else type(source).__name__.lower()) + SUFFIX)
    path = Path(os.path.abspath(source))  # noqa: PTH100 (a link keeps its own name)
    return Path(model_name(path).removeprefix(TORCHVISION) + SUFFIX)


def _notes(manifest: Manifest, add_dropout: float | None) -> Iterator[str]:
    if rounded := manifest.checks.get("rounded_rows"):
        yield (
            f"{rounded:,.0f} of {manifest.checks['compared_rows']:,.0f} example rows differ "
            "from the library's results by more than 1e-5, since float32 rounds a value, as "
            "across a split."
        )
    if manifest.heads.keys() == {"softmax"} and manifest.encoders[0].views:  # trees have none
        yield no_dropout_note()
    if add_dropout is not None:
        yield (
            "The model was not trained with the added dropout, so its samples may say little. "
            "`edgeuq bench` shows whether they beat softmax."
        )
    if manifest.checks.get("precision_real") == 0:
        yield (
            f"{manifest.precision} was judged on generated inputs, which is weak evidence. Add "
            f"{option('--example')} with real rows."
        )


def no_dropout_note() -> str:
    return (
        f"The model has no dropout to sample, so {option('--method', 'mc')} is not available. "
        "Add another method with `edgeuq fit`, or export with "
        f"{option('--add-dropout', 'RATE')}."
    )
