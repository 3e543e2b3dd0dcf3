"""The packed model, from the model's own inputs to the result fields."""

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.errors import EdgeuqError, OptionError, warn
from edgeuq.graph.edit import IR_VERSION, OPSET, prune
from edgeuq.modalities.tabular import NumberSettings
from edgeuq.pack.cascade import JoinedCascade
from edgeuq.pack.cells import has_unseen_category, nan_for_bad_values
from edgeuq.pack.engine import JoinedGraph, mask_bytes
from edgeuq.pack.novelty import novelty_fields
from edgeuq.pack.tasks import NODES_OF_KIND
from edgeuq.pack.tasks.summary import DrawNodes, SummaryNodes, as_reported
from edgeuq.pack.terms import TINY, Term
from edgeuq.runtime.early_exit import StagedEngine, StagedMethod
from edgeuq.runtime.plan import ScorePlan
from edgeuq.spelling import option
from edgeuq.uncertainty.exits import DISSENT, EXIT, ExitScales
from edgeuq.uncertainty.limits import NOVEL, REASONS, Deferral
from edgeuq.version import VERSION

MAX_FILE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the nodes
MAX_MASK_BYTES = 2**28
_COARSEST_STEP = 1e-3  # of a float32 output, in units of the target's spread

# Many rows can lie exactly on a threshold, as votes do. Rounding must not lift them over it.
_THRESHOLD_MARGIN = 2e-6
# By the NumPy kind of `score`'s field. A label's name, or a reason, becomes its index.
_DTYPES = {"f": ir.DataType.FLOAT, "b": ir.DataType.BOOL} | dict.fromkeys("UOi", ir.DataType.INT64)


def assemble(plan: ScorePlan) -> ir.Model:
    _refuse_large_masks(plan)
    inputs = [
        ir.val(item.name, ir.DataType.from_numpy(np.dtype(item.dtype)), item.shape)
        for item in plan.bundle.manifest.inputs
    ]
    graph = ir.Graph(inputs, [], nodes=[], opset_imports={"": OPSET}, name="edgeuq")
    model = ir.Model(graph, ir_version=IR_VERSION, producer_name="edgeuq", producer_version=VERSION)
    if isinstance(plan.engine, StagedEngine) and isinstance(plan.method, StagedMethod):
        draws = JoinedCascade(model, plan.engine, plan.method).cascade_draws()
    else:
        draws = JoinedGraph(model, plan.engine).draws(plan.method, plan.views)
    add_outputs(graph, draws, plan)
    prune(model)
    if plan.bundle.manifest.precision == "int8":
        _keep_sums_apart_from_norms(graph)
    passes.RemoveUnusedOpsetsPass()(model)
    _refuse_large_weights(model)
    _warn_of_float32(model, plan)
    return model


def serialise(model: ir.Model, metadata: Mapping[str, str]) -> bytes:
    model.metadata_props.update(metadata)
    ir.external_data.load_to_model(model)
    content: bytes = ir.to_proto(model).SerializeToString()
    return content


def _keep_sums_apart_from_norms(graph: ir.Graph) -> None:
    """`score` turns off the fusion of Add and LayerNormalization, and a reader may set no option.

    The fused operator rounds differently, which int8 magnifies to 1e-2. Sum is not fused.
    """
    for node in graph.all_nodes():
        users = (user.op_type for user in node.outputs[0].consumers())
        if node.op_type == "Add" and "LayerNormalization" in users:
            node.op_type = "Sum"


def _refuse_large_masks(plan: ScorePlan) -> None:
    method, max_tokens = plan.method, plan.engine.modality.lengths.most
    if (size := mask_bytes(method, max_tokens)) > MAX_MASK_BYTES:
        texts = f" for texts of up to {max_tokens:,} tokens" if max_tokens else ""
        shorter = ' or a lower "max_tokens" in --preprocess' if max_tokens else ""
        raise OptionError(
            f"Cannot pack dropout masks of over {MAX_MASK_BYTES / 1000000.0:,.0f} MB: these take "
            f"{size / 1000000.0:,.0f} MB{texts}. Lower {option('--k')}, or export again with "
            f"{option('--sample', 'head')}{shorter}."
        )


def _refuse_large_weights(model: ir.Model) -> None:
    tensors = (v.const_value for graph in model.graphs() for v in graph.initializers.values())
    if (size := sum(each.nbytes for each in tensors if each is not None)) > MAX_FILE_BYTES:
        raise OptionError(
            "Cannot pack a model of over 2 GB, the limit of one ONNX file: this one takes "
            f"{size / 1000000000.0:.2f} GB. Export it with {option('--precision', 'int8')}, or "
            "pack fewer members."
        )


def _warn_of_float32(model: ir.Model, plan: ScorePlan) -> None:
    values = ir.convenience.create_value_mapping(model.graph).values()
    if any(value.dtype == ir.DataType.DOUBLE for value in values):
        warn(
            "The model itself uses float64, for which browsers and phones lack many operators. "
            "If the file does not load there, export the model in float32."
        )
    output = plan.method.head.output
    for mean, std in np.broadcast(output.target_mean, output.target_std):
        if (step := float(np.spacing(np.float32(abs(mean))))) > _COARSEST_STEP * std:
            warn(
                f"Outputs are float32, which rounds values near {mean:g} to steps of {step:.2g}. "
                "For finer ones, export without the target's mean and add it yourself."
            )


def add_outputs(graph: ir.Graph, draws: DrawNodes, plan: ScorePlan) -> None:
    # `score` refuses some rows, as one whose samples are not finite. A graph marks them instead.
    zero_or_nan, is_unseen = (draws.samples * 0.0).sum(1, 2), None
    if isinstance(settings := plan.bundle.manifest.settings, NumberSettings):
        inputs = [Term(draws.samples.build, value) for value in graph.inputs]
        zero_or_nan = zero_or_nan + nan_for_bad_values(inputs, settings)
        is_unseen = has_unseen_category(inputs, settings)
    if is_unseen is not None and not plan.shows_unseen:
        zero_or_nan = is_unseen.choose(math.nan, zero_or_nan)
    is_finite = zero_or_nan.op("Equal", 0.0)
    cleaned = DrawNodes(is_finite.choose(draws.samples, 0.0), draws.noise_free, draws.views)
    cleaned = _scaled(cleaned, plan.exit_scales) if plan.exit_scales else cleaned
    like = plan.no_scores().fields()
    for name, term in _fields(cleaned, plan, list(like), is_unseen).items():
        if any(name == value.name for value in graph.inputs):
            raise EdgeuqError(
                f"Cannot pack a model with an input named {name!r}, which is also a result "
                "field. Rename the input in the model, and export it again."
            )
        dtype, per_label = _DTYPES[like[name].dtype.kind], like[name].shape[1:]
        if name in ("set", "defer"):
            term = term | ~is_finite
        elif name == "defer_reason" and plan.deferral:
            term = is_finite.choose(term, float(plan.deferral.reasons[0])).cast(dtype)
        elif dtype == ir.DataType.FLOAT:
            term = term + zero_or_nan
        elif name == EXIT:
            term = term.cast(dtype)
        output = term.op("Squeeze", [1] if per_label else [1, 2]).value
        output.name, output.dtype, output.shape = name, dtype, ir.Shape(["batch", *per_label])
        graph.outputs.append(output)


def _scaled(draws: DrawNodes, scales: ExitScales) -> DrawNodes:
    exits = draws.views[EXIT]
    by_exit = exits.constant(scales.by_exit).op("Gather", exits.cast(ir.DataType.INT64))
    factors = (by_exit + draws.views[DISSENT] * scales.by_dissent).exp()
    return DrawNodes(draws.samples * factors, draws.noise_free, draws.views, draws)


def _fields(
    draws: DrawNodes, plan: ScorePlan, names: list[str], is_unseen: Term | None
) -> dict[str, Term]:
    output = plan.method.head.output
    summary = NODES_OF_KIND[output.kind](
        draws, output, plan.calibrator, plan.raw_information, plan.keeps_prediction
    )
    fields = {EXIT: draws.views[EXIT]} if EXIT in names else {}
    if plan.novelty:
        method, raw = plan.method.sampling.method, summary.uncalibrated
        fields |= novelty_fields(
            plan.novelty, method, raw, plan.measures, plan.novelty_share, is_unseen
        )
    if plan.cover:
        fields |= summary.covering(plan.cover)
    own = [name for name in names if name not in (*fields, "uncertainty", "defer", "defer_reason")]
    fields |= {name: summary.field(name) for name in own}
    if plan.measure:
        fields["uncertainty"] = fields[plan.measure]
    if plan.deferral:
        failed = _failed_tests(plan.deferral, summary, fields, plan.measure)
        reason: Term | float = 0.0
        for place, test in reversed(list(zip(plan.deferral.reasons, failed, strict=True))):
            reason = fields["defer_reason"] = test.choose(float(place), reason)
        if is_unseen is not None:
            fields["defer_reason"] = is_unseen.choose(float(REASONS.index(NOVEL)), reason)
        fields["defer"] = fields["defer_reason"] > 0.0
    return {name: fields[name] for name in names}


def _failed_tests(
    deferral: Deferral, summary: SummaryNodes, fields: dict[str, Term], measure: str | None
) -> list[Term]:
    failed = []
    if deferral.novel_above is not None:
        failed.append(_is_above(fields["novelty"], float(deferral.novel_above)))
    if deferral.miss_floors:
        floors = np.array(list(deferral.miss_floors.values()))
        chances = summary.passed_over.op("Gather", list(deferral.miss_floors), axis=2)
        # Under float32's range every row counts as reaching the floor, which misses no more.
        failed.append((chances >= np.where(floors < TINY, 0, floors)).cast().max(2) > 0.0)
    if (threshold := deferral.uncertain_above) is not None:
        is_lifted = measure in summary.lifted_measures
        failed.append(
            _is_above(fields["uncertainty"], as_reported(threshold) if is_lifted else threshold)
        )
    if deferral.widest_spans is not None:
        failed.append((summary.spans > deferral.widest_spans).cast().max(2) > 0.0)
    return failed


def _is_above(values: Term, threshold: float) -> Term:
    return values > threshold + abs(threshold) * _THRESHOLD_MARGIN
