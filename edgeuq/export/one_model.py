"""One model's export, step by step: load, shrink, trace, split, check, and reduce the precision."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from edgeuq.bundle import Bundle, Precision
from edgeuq.errors import OptionError
from edgeuq.export.assembly import finish_bundle, write_bundle
from edgeuq.export.assumptions import Assumption
from edgeuq.export.conversion import Converted, convert, reduce_precision
from edgeuq.export.estimator_parity import compare_with_estimator, is_ordinary
from edgeuq.export.modalities import plan_inputs
from edgeuq.export.modalities.plan import InputEvidence, InputPlan
from edgeuq.export.parity import mask_parity_error, parity_error
from edgeuq.export.precision import judge_precision
from edgeuq.export.preprocess_file import Declared
from edgeuq.export.shrinking.judging import judge, time_against
from edgeuq.export.shrinking.pipeline import Smaller, shrink
from edgeuq.export.site_selection import SamplingChoice
from edgeuq.export.sources import Model, Source, load_source
from edgeuq.export.sources.estimators import is_estimator, load_estimator, saved_estimator
from edgeuq.export.static_int8 import Fixed, fix_what_holds, real_rows
from edgeuq.export.tasks import plan_output
from edgeuq.export.tasks.plan import OutputEvidence, output_width
from edgeuq.export.tracing.onnx_model import OnnxModel
from edgeuq.export.tracing.source_model import SourceModel, WantedOutput
from edgeuq.export.tracing.torch_model import TorchModel
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    """The arguments of `export`, once checked. Every member of an ensemble has the same."""

    sample: str
    add_dropout: float | None
    precision: Precision
    code: Path | None
    model: str | None
    weights: str | None
    trust_pickle: bool
    example: Any
    tokenizer: str | None
    declared: Declared
    labels: Sequence[str] | None
    output_kind: str | None
    wanted: WantedOutput
    reading: ReadOptions
    shrink: float | None
    seed: int


@dataclass(frozen=True)
class ExportedModel:
    bundle: Bundle
    choices: Sequence[SamplingChoice]
    notes: Sequence[str]  # what the user should hear of
    assumed: Sequence[Assumption]
    speed_up: float | None  # of a shrunk model


def export_model(
    given: Model, options: ExportOptions, folder: Path, scratch: Path, show: ShowStep
) -> ExportedModel:
    show("Loading the model", None)
    if is_estimator(given := saved_estimator(given, options.trust_pickle)):
        source = load_estimator(given, options.example, options.reading, scratch)
    else:
        source = load_source(
            given,
            code=options.code,
            model=options.model,
            weights=options.weights,
            trust_pickle=options.trust_pickle,
        )
    model = _runnable(source, options.wanted, scratch)
    given_inputs = InputEvidence(
        model, source, options.declared, options.tokenizer, options.example, options.reading
    )
    inputs, rows = plan_inputs(given_inputs)
    smaller = None
    if options.shrink is not None:
        smaller = _shrunk(model, source, inputs, options, scratch, show)
        model = smaller.model

    show("Tracing", None)
    converted = _converted(model, source, inputs, options, scratch, smaller)

    show("Checking against the source", None)
    precision, blueprint = options.precision, converted.blueprint
    inputs = blueprint.inputs
    full_folder = folder if precision == "fp32" else Path(tempfile.mkdtemp(dir=scratch))
    engine = full = write_bundle(full_folder, converted.model, converted.shapes, blueprint, "fp32")
    checks = _verify(full, model, converted)
    if source.estimator is not None:
        checks |= compare_with_estimator(source.estimator, full, blueprint.outputs)
    speed_up = None
    if smaller is not None:
        show("Comparing with the original", None)
        checks |= judge(smaller.original, full, smaller.held_out) | {"shrink": smaller.factor}
        checks["shrink_asked"] = options.shrink or 1
        speed_up = time_against(smaller.original, full, smaller.held_out)
    fixed = Fixed(converted)
    if rows is not None and (table := full.bundle.manifest.table):
        rows = rows[is_ordinary(rows, table)]
    if precision == "int8":
        real = partial(real_rows, given_inputs, inputs, rows)
        fixed = fix_what_holds(converted, full, real, scratch, show)
    if precision != "fp32":
        step = f"Comparing {precision} with fp32"
        show(step, None)
        shapes = reduce_precision(fixed.converted, precision, scratch, has_begun=bool(fixed.checks))
        engine = write_bundle(folder, fixed.converted.model, shapes, blueprint, precision)
        judged = rows if fixed.judged is None else fixed.judged
        checks |= judge_precision(full, engine, inputs, judged, lambda done: show(step, done))
    return ExportedModel(
        finish_bundle(engine, inputs, checks | fixed.checks, smaller.taught if smaller else None),
        converted.choices,
        (
            *(f"Assumed: {each}." for each in model.assumed),
            *inputs.notes,
            *fixed.notes,
        ),
        blueprint.assumed,
        speed_up,
    )


def _converted(
    model: SourceModel,
    source: Source,
    inputs: InputPlan,
    options: ExportOptions,
    scratch: Path,
    smaller: Smaller | None = None,
) -> Converted:
    sample = inputs.generate(4, 12, 0)
    seen = model.run(sample.feed)
    seen = seen.reshape(sample.rows, output_width(seen, sample.rows))
    described = {"name": source.description, "form": source.form}
    return convert(
        model,
        described | ({"left_alone": smaller.left_alone} if smaller else {}),
        source.assumed,
        inputs,
        lambda graph, shapes: plan_output(
            OutputEvidence(
                graph=graph,
                shapes=shapes,
                seen=seen,
                kind=options.output_kind or source.output_kind or model.output_kind,
                labels=options.labels,
                config=source.config,
                stored_labels=source.labels or model.labels,
                target=options.declared.target,
            )
        ),
        options.sample,
        options.add_dropout,
        scratch,
    )


def _shrunk(
    model: SourceModel,
    source: Source,
    inputs: InputPlan,
    options: ExportOptions,
    scratch: Path,
    show: ShowStep,
) -> Smaller:
    """The original is exported first, so that any fault of its shows before the long work."""
    assert options.shrink is not None
    if not isinstance(model, TorchModel):
        raise OptionError(
            f"{option('--shrink')} trains the model, which takes a PyTorch module, and "
            f"{source.description} is none. Export that module, or leave it out."
        )
    show("Tracing the original", None)
    converted, folder = (
        _converted(model, source, inputs, options, scratch),
        Path(tempfile.mkdtemp(dir=scratch)),
    )
    original = write_bundle(folder, converted.model, converted.shapes, converted.blueprint, "fp32")
    _verify(original, model, converted)
    del converted
    return shrink(
        model, original, options.example, options.reading, options.shrink, options.seed, show
    )


def _runnable(source: Source, wanted: WantedOutput, scratch: Path) -> SourceModel:
    if source.onnx_path is not None:
        return OnnxModel(source.onnx_path, wanted, scratch)
    assert source.module is not None
    return TorchModel(source.module, wanted, source.original)


def _verify(engine: Engine, model: SourceModel, converted: Converted) -> dict[str, float]:
    inputs, outputs = converted.blueprint.inputs, converted.blueprint.outputs
    checks = {"parity_error": parity_error(engine, model.run, inputs, outputs)}
    if inputs.check_raw is not None:
        checks["raw_rows"] = float(inputs.check_raw(engine.prepare))
    if converted.blueprint.sampled:
        checks["mask_parity_error"] = mask_parity_error(
            engine, converted.masked_reference, inputs, outputs, converted.batch_axes
        )
    return checks
