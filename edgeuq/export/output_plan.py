"""Working out what a model's outputs mean, and refusing the tasks that edgeuq does not score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.bundle import Output
from edgeuq.errors import EdgeuqError
from edgeuq.export.output_kinds import FORMS, regression_width, split_kind
from edgeuq.export.preprocess_file import TargetKeys
from edgeuq.graph.outputs import (
    final_activation,
    set_output,
    to_log_concentrations,
    to_log_variance,
)
from edgeuq.graph.shapes import Shapes
from edgeuq.uncertainty.logits import softmax
from edgeuq.uncertainty.quantiles import parse_levels

_KIND_AFTER = {
    "softmax": "probabilities",
    "log-softmax": "log-probabilities",
    "sigmoid": "probabilities",
    "log-sigmoid": "log-probabilities",
}
_SINGLE_LABEL_ONLY = "edgeuq scores models that give one class or one value a row."


@dataclass(frozen=True)
class OutputPlan:
    output: Output
    labels: tuple[str, ...]
    source_kind: str  # as --output-kind takes it
    source_width: int

    def as_source(self, outputs: Array) -> Array:
        """The bundle's outputs in the source's own terms, to compare the two."""
        is_binary = self.source_width < self.output.width
        name, form = split_kind(self.source_kind)
        if name == "dirichlet":
            return FORMS[name][form](outputs)
        if name == "gaussian":
            return np.stack([outputs[..., 0], FORMS[name][form](outputs[..., 1])], axis=-1)
        if self.source_kind in ("probabilities", "log-probabilities"):
            chances = softmax(outputs)[..., -self.source_width :]
            return chances if self.source_kind == "probabilities" else np.log(chances + 1e-300)
        return outputs[..., 1:] - outputs[..., :1] if is_binary else outputs


def output_width(seen: Array, rows: int) -> int:
    if seen.shape[:1] != (rows,):
        raise EdgeuqError(
            f"For {rows} rows, the model gives an output of shape {list(seen.shape)}. "
            "It must take and give the batch as its first axis."
        )
    if sum(size > 1 for size in seen.shape[1:]) > 1:
        raise EdgeuqError(
            f"The model gives scores of shape {list(seen.shape[1:])} for each row, as in token "
            f"tagging, generation or segmentation. {_SINGLE_LABEL_ONLY}"
        )
    return math.prod(seen.shape[1:])


def plan_output(
    graph: ir.Graph,
    shapes: Shapes,
    seen: Array,
    kind: str | None,
    labels: Sequence[str] | None,
    config: Any,
    declared: TargetKeys,
) -> OutputPlan:
    """Also rewrites the graph's output to match. `seen` is the source's output on some rows."""
    if "tokens" in shapes.axes(graph.outputs[0]):
        raise EdgeuqError(f"The model scores each token, as in token tagging. {_SINGLE_LABEL_ONLY}")
    width = seen.shape[1]
    if kind is not None and regression_width(kind):
        return _regression(graph, seen, kind, labels, declared)
    if kind is None and getattr(config, "problem_type", None) == "regression":
        return _regression(graph, seen, "value", labels, declared)
    if kind is not None and split_kind(kind)[0] == "dirichlet":
        _refuse_target_scaling(declared)
        return _dirichlet(graph, seen, kind, _labels(labels, config, width))

    activation, before_activation = final_activation(graph, shapes)
    if activation in ("sigmoid", "log-sigmoid") and width > 1:
        raise EdgeuqError(
            f"The model ends in a sigmoid over {width} outputs, so it is multi-label. "
            f"{_SINGLE_LABEL_ONLY}"
        )
    if kind is None and width == 1:
        logit = _KIND_AFTER[activation] if activation else "logits"
        raise EdgeuqError(
            f"The model has one output. Add --output-kind {logit} if it chooses between two "
            "classes, or --output-kind value if it predicts a number."
        )
    kind = kind or (_KIND_AFTER[activation] if activation else _kind_of(seen))
    _refuse_target_scaling(declared)
    found = _KIND_AFTER[activation] if activation else _kind_of(seen, kind)
    if found != kind:
        raise EdgeuqError(
            f"The model's outputs are {found}, not {kind}. Use --output-kind {found}; if each "
            "output is a label of its own, the model is multi-label, which is not supported."
        )
    holds = "logits" if activation else kind
    set_output(graph, before_activation, width, holds=holds, binary=width == 1)
    output = Output(kind="logits", width=max(width, 2), normalised=holds != "logits")
    return OutputPlan(output, _labels(labels, config, output.width), kind, width)


def _dirichlet(graph: ir.Graph, seen: Array, kind: str, labels: tuple[str, ...]) -> OutputPlan:
    width, form = seen.shape[1], split_kind(kind)[1]
    if width < 2:
        raise EdgeuqError("A Dirichlet has an output for each class, and the model has only one.")
    if form != "log-concentration" and seen.min() < 0:
        raise EdgeuqError(
            f"The model gives negative outputs, which cannot be a Dirichlet's {form}. If they "
            "are logs, use --output-kind dirichlet:log-concentration."
        )
    set_output(graph, graph.outputs[0], width)
    to_log_concentrations(graph, form)
    return OutputPlan(Output(kind="dirichlet", width=width), labels, kind, width)


def _regression(
    graph: ir.Graph, seen: Array, kind: str, labels: Sequence[str] | None, declared: TargetKeys
) -> OutputPlan:
    width, (name, form) = seen.shape[1], split_kind(kind)
    if width != regression_width(kind):
        raise EdgeuqError(
            f"The model predicts {width} value{'s' * (width > 1)} a row, and {kind} has "
            f"{regression_width(kind)}. Use --output-kind value for one, gaussian for a mean and "
            "its spread, or quantiles with a level for each."
        )
    if labels is not None:
        raise EdgeuqError("A model that predicts a value has no classes. Leave out --labels.")
    set_output(graph, graph.outputs[0], width)
    mean, std = declared.target_mean or 0.0, declared.target_std or 1.0
    output = Output(kind="value", width=width, target_mean=mean, target_std=std)
    if name == "quantiles":  # they are sorted as they are read, so their order does not matter
        output = replace(output, kind="quantiles", levels=tuple(sorted(parse_levels(form))))
    elif name == "gaussian":
        if form != "log-variance" and seen[:, 1].min() < 0:
            raise EdgeuqError(
                f"The model's second output is negative for some rows, so it is not a {form}. "
                "If it is a log, use --output-kind gaussian:log-variance; the mean comes first."
            )
        to_log_variance(graph, form)
        output = replace(output, kind="gaussian")
    return OutputPlan(output, (), kind, width)


def _refuse_target_scaling(declared: TargetKeys) -> None:
    if declared.target_mean is not None or declared.target_std is not None:
        raise EdgeuqError("--preprocess scales a target, but this is a classifier. Leave that out.")


def _kind_of(seen: Array, declared: str | None = None) -> str:
    """Outputs that always sum to 1 are probabilities, however the model computed them."""
    with np.errstate(over="ignore"):
        candidates = {"probabilities": seen, "log-probabilities": np.exp(seen)}
    for kind, chances in candidates.items():
        sums_to_one = np.allclose(chances.sum(axis=1), 1, atol=1e-4)
        is_binary = seen.shape[1] == 1 and kind == declared
        if (sums_to_one or is_binary) and chances.min() >= 0 and chances.max() <= 1:
            return kind
    return "logits"


def _labels(given: Sequence[str] | None, config: Any, count: int) -> tuple[str, ...]:
    if given is not None:
        names = tuple(map(str, given))
        if len(names) != count or len(set(names)) != count or "" in names:
            raise EdgeuqError(
                f"The model has {count} classes, so --labels needs {count} different names, in "
                f"the order of its outputs; it has {len(set(names) - {''})}."
            )
        return names
    stored = getattr(config, "id2label", None) or {}
    if stored.keys() != set(range(count)):
        return tuple(map(str, range(count)))
    # ImageNet has two classes called "crane", and a result needs a name for each.
    names = tuple(str(stored[index]) for index in range(count))
    return tuple(f"{n} ({i})" if names.count(n) > 1 else n for i, n in enumerate(names))
