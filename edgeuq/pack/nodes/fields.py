"""From draws to the graph's outputs: the fields of `score`, under the same names."""

import onnx_ir as ir

from edgeuq.errors import EdgeuqError
from edgeuq.pack.nodes.novelty import novelty_fields
from edgeuq.pack.nodes.summary import DrawNodes, as_reported, nodes_of
from edgeuq.pack.nodes.terms import Term
from edgeuq.runtime.plan import ScorePlan

# Many rows can lie exactly on a threshold, as votes do. Rounding must not lift them over it.
_THRESHOLD_MARGIN = 2e-6
# By the NumPy kind of `score`'s field. A label's name becomes its index.
_DTYPES = {"f": ir.DataType.FLOAT, "b": ir.DataType.BOOL, "U": ir.DataType.INT64}


def add_outputs(graph: ir.Graph, draws: DrawNodes, plan: ScorePlan) -> None:
    # `score` refuses a row whose samples are not finite. A graph cannot, so it marks the row.
    zero_or_nan = (draws.samples * 0.0).sum(1, 2)
    is_finite = zero_or_nan.op("Equal", 0.0)
    cleaned = DrawNodes(is_finite.choose(draws.samples, 0.0), draws.noise_free, draws.views)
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
        elif dtype == ir.DataType.FLOAT:
            term = term + zero_or_nan
        output = term.op("Squeeze", [1] if per_label else [1, 2]).value
        output.name, output.dtype, output.shape = name, dtype, ir.Shape(["batch", *per_label])
        graph.outputs.append(output)


def _fields(draws: DrawNodes, plan: ScorePlan, names: list[str]) -> dict[str, Term]:
    output = plan.method.head.output
    kind = nodes_of(output.kind)
    summary = kind(draws, output, plan.calibrator)
    fields: dict[str, Term] = {}
    if plan.novelty:
        raw = summary if plan.calibrator is None else kind(draws, output, None)
        fields |= novelty_fields(plan.novelty, plan.method.sampling.method, raw, plan.measures)
    if plan.cover:
        fields |= summary.covering(plan.cover)
    own = [name for name in names if name not in (*fields, "uncertainty", "defer")]
    fields |= {name: summary.field(name) for name in own}
    if plan.measure:
        fields["uncertainty"] = fields[plan.measure]
    if (threshold := plan.defer_above) is not None:
        if plan.measure in summary.lifted_measures:
            threshold = as_reported(threshold)
        fields["defer"] = fields["uncertainty"] > threshold + abs(threshold) * _THRESHOLD_MARGIN
    return {name: fields[name] for name in names}
