"""From draws to the graph's outputs: the fields of `score`, under the same names."""

import numpy as np
import onnx_ir as ir

from edgeuq.errors import EdgeuqError
from edgeuq.pack.nodes.novelty import novelty_fields
from edgeuq.pack.nodes.summary import DrawNodes, SummaryNodes, as_reported, nodes_of
from edgeuq.pack.nodes.terms import TINY, Term
from edgeuq.runtime.plan import ScorePlan
from edgeuq.uncertainty.deferral import Deferral
from edgeuq.uncertainty.exits import DISSENT, EXIT, ExitScales

# Many rows can lie exactly on a threshold, as votes do. Rounding must not lift them over it.
_THRESHOLD_MARGIN = 2e-6
# By the NumPy kind of `score`'s field. A label's name, or a reason, becomes its index.
_DTYPES = {"f": ir.DataType.FLOAT, "b": ir.DataType.BOOL} | dict.fromkeys("UOi", ir.DataType.INT64)


def add_outputs(graph: ir.Graph, draws: DrawNodes, plan: ScorePlan) -> None:
    # `score` refuses a row whose samples are not finite. A graph cannot, so it marks the row.
    zero_or_nan = (draws.samples * 0.0).sum(1, 2)
    is_finite = zero_or_nan.op("Equal", 0.0)
    cleaned = DrawNodes(is_finite.choose(draws.samples, 0.0), draws.noise_free, draws.views)
    cleaned = _scaled(cleaned, plan.exit_scales) if plan.exit_scales else cleaned
    like = plan.no_scores().fields()
    for name, term in _fields(cleaned, plan, list(like)).items():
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


def _fields(draws: DrawNodes, plan: ScorePlan, names: list[str]) -> dict[str, Term]:
    output = plan.method.head.output
    summary = nodes_of(output.kind)(draws, output, plan.calibrator, plan.raw_information)
    fields = {EXIT: draws.views[EXIT]} if EXIT in names else {}
    if plan.novelty:
        method, raw = plan.method.sampling.method, summary.uncalibrated
        fields |= novelty_fields(plan.novelty, method, raw, plan.measures, plan.novelty_share)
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
    return failed


def _is_above(values: Term, threshold: float) -> Term:
    return values > threshold + abs(threshold) * _THRESHOLD_MARGIN
