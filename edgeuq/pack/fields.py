"""From draws to the graph's outputs: the fields of `score`, under the same names."""

import onnx_ir as ir

from edgeuq.errors import EdgeuqError
from edgeuq.pack.classes import LogitsNodes
from edgeuq.pack.dirichlet import DirichletNodes
from edgeuq.pack.lifted import as_reported
from edgeuq.pack.novelty import novelty_fields
from edgeuq.pack.regression import GaussianNodes, QuantilesNodes, ValueNodes
from edgeuq.pack.summary import DrawNodes, SummaryNodes
from edgeuq.pack.terms import Term
from edgeuq.runtime.plan import ScorePlan

NODE_KINDS: dict[str, type[SummaryNodes]] = {
    "logits": LogitsNodes,
    "dirichlet": DirichletNodes,
    "value": ValueNodes,
    "gaussian": GaussianNodes,
    "quantiles": QuantilesNodes,
}
# Many rows can lie exactly on a threshold, as votes do. Rounding must not lift them over it.
_THRESHOLD_MARGIN = 2e-6
_PER_LABEL = ("probabilities", "set")


def add_outputs(graph: ir.Graph, draws: DrawNodes, plan: ScorePlan) -> None:
    # `score` refuses a row whose samples are not finite. A graph cannot, so it marks the row.
    zero_or_nan = (draws.samples * 0.0).sum(1, 2)
    is_finite = zero_or_nan.op("Equal", 0.0)
    cleaned = DrawNodes(is_finite.choose(draws.samples, 0.0), draws.noise_free, draws.views)
    labels = plan.bundle.manifest.labels
    for name, term in _fields(cleaned, plan).items():
        if any(name == value.name for value in graph.inputs):
            raise EdgeuqError(
                f"Cannot pack a model with an input named {name!r}, which is also a result "
                "field. Rename the input in the model, and export it again."
            )
        if name in ("set", "defer"):
            dtype, term = ir.DataType.BOOL, term | ~is_finite
        elif name == "prediction" and labels:
            dtype = ir.DataType.INT64
        else:
            dtype, term = ir.DataType.FLOAT, term + zero_or_nan
        output = term.op("Squeeze", [1] if name in _PER_LABEL else [1, 2]).value
        output.name, output.dtype = name, dtype
        output.shape = ir.Shape(["batch", len(labels)] if name in _PER_LABEL else ["batch"])
        graph.outputs.append(output)


def _fields(draws: DrawNodes, plan: ScorePlan) -> dict[str, Term]:
    output = plan.method.head.output
    kind = NODE_KINDS[output.kind]
    summary = kind(draws, output, plan.calibrator)
    fields: dict[str, Term] = {}
    if plan.novelty:
        raw = summary if plan.calibrator is None else kind(draws, output, None)
        fields |= novelty_fields(plan.novelty, plan.method.sampling.method, raw, plan.measures)
    if plan.cover:
        fields |= summary.covering(plan.cover)
    names = list(plan.no_scores().fields())
    own = [name for name in names if name not in (*fields, "uncertainty", "defer")]
    fields |= {name: summary.field(name) for name in own}
    if plan.measure:
        fields["uncertainty"] = fields[plan.measure]
    if (threshold := plan.defer_above) is not None:
        if plan.measure in summary.lifted_measures:
            threshold = as_reported(threshold)
        fields["defer"] = fields["uncertainty"] > threshold + abs(threshold) * _THRESHOLD_MARGIN
    return {name: fields[name] for name in names}
