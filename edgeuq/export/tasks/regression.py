"""Bringing a regression's output to a value, a mean and log-variance, or quantiles."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.export.tasks.plan import OutputChange, OutputEvidence, OutputExport, OutputPlan
from edgeuq.graph.passes.outputs import set_output, to_log_variance
from edgeuq.spelling import option
from edgeuq.tasks.regression.quantiles import parse_levels
from edgeuq.uncertainty.summary import Output

# The default first, and how each is computed from the bundle's log-variance.
_SPREADS: dict[str, Callable[[Array], Array]] = {
    "variance": np.exp,
    "log-variance": np.positive,
    "std": lambda logs: np.exp(logs / 2),
}


def columns(kind: str) -> int:
    name, _, levels = kind.partition(":")
    return len(parse_levels(levels)) if name == "quantiles" else 1 + (name == "gaussian")


def plan(given: OutputEvidence) -> OutputPlan:
    graph, kind, width = given.graph, given.kind or "value", given.seen.shape[1]
    name, _, form = kind.partition(":")
    has_several = name == "value" and width > 1
    if width != columns(kind) and not has_several:
        raise OptionError(
            f"The model predicts {width} value{'s' * (width > 1)} a row, and {kind} has "
            f"{columns(kind)}. Use {option('--output-kind', 'value')} for one of each target, "
            "gaussian for a mean and its spread, or quantiles with a level for each."
        )
    if given.labels is not None and not has_several:
        raise OptionError(
            f"A model that predicts one value has no classes or targets to name. Leave out "
            f"{option('--labels')}."
        )
    set_output(graph, graph.outputs[0], width)
    mean, std = given.target.scaling(width if has_several else 1)
    output = Output(kind=name, width=width, target_mean=mean, target_std=std)
    if has_several:
        return OutputPlan(output, given.names(width), np.positive)
    if name == "quantiles":  # they are sorted as they are read, so their order does not matter
        output = replace(output, levels=tuple(sorted(parse_levels(form))))
    if name != "gaussian":
        return OutputPlan(output, (), np.positive)
    form = form or "variance"
    if form != "log-variance" and given.seen[:, 1].min() < 0:
        raise OptionError(
            f"The model's second output is negative for some rows, so it is not a {form}. If it "
            f"is a log, use {option('--output-kind', 'gaussian:log-variance')}; the mean comes "
            "first."
        )
    to_log_variance(graph, form)
    return OutputPlan(
        output, (), lambda both: np.stack([both[..., 0], _SPREADS[form](both[..., 1])], axis=-1)
    )


def change(expected: Array, found: Array) -> OutputChange:
    """Each output against its own spread, since targets may differ in scale."""
    spreads = np.where(
        np.ptp(expected, axis=0) > 0, expected.std(axis=0), np.abs(expected).max() or 1
    )
    return OutputChange((np.abs(found - expected) / spreads).max(axis=1))


EXPORT = OutputExport(
    kinds={"value": (), "gaussian": tuple(_SPREADS), "quantiles": ("Q,Q,...",)},
    claims=lambda given: getattr(given.config, "problem_type", None) == "regression",
    plan=plan,
    change=change,
    columns=columns,
)
