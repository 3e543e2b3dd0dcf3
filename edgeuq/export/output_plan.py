"""Working out what a model's outputs mean, and refusing the tasks that edgeuq does not score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.bundle import Output
from edgeuq.errors import EdgeuqError
from edgeuq.export.preprocess_file import Declared
from edgeuq.graph.outputs import final_activation, set_output
from edgeuq.graph.shapes import Shapes
from edgeuq.uncertainty.logits import softmax

OUTPUT_KINDS = ("logits", "probabilities", "log-probabilities", "value")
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
    source_kind: str  # one of OUTPUT_KINDS
    source_width: int

    def as_source(self, outputs: Array) -> Array:
        """The bundle's outputs in the source's own terms, to compare the two."""
        is_binary = self.source_width < self.output.width
        if self.source_kind in ("probabilities", "log-probabilities"):
            chances = softmax(outputs)[..., -self.source_width :]
            return chances if self.source_kind == "probabilities" else np.log(chances + 1e-300)
        return outputs[..., 1:] - outputs[..., :1] if is_binary else outputs


def check_kind(kind: str | None) -> None:
    if kind is not None and kind not in OUTPUT_KINDS:
        raise EdgeuqError(f"Unknown --output-kind {kind!r}. Use one of: {', '.join(OUTPUT_KINDS)}.")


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
    declared: Declared,
) -> OutputPlan:
    """Also rewrites the graph's output to match. `seen` is the source's output on some rows."""
    if "tokens" in shapes.axes(graph.outputs[0]):
        raise EdgeuqError(f"The model scores each token, as in token tagging. {_SINGLE_LABEL_ONLY}")
    width = seen.shape[1]
    activation, before_activation = final_activation(graph, shapes)
    if activation in ("sigmoid", "log-sigmoid") and width > 1:
        raise EdgeuqError(
            f"The model ends in a sigmoid over {width} outputs, so it is multi-label. "
            f"{_SINGLE_LABEL_ONLY}"
        )
    if kind is None and getattr(config, "problem_type", None) == "regression":
        kind = "value"
    if kind is None and width == 1:
        logit = _KIND_AFTER[activation] if activation else "logits"
        raise EdgeuqError(
            f"The model has one output. Add --output-kind {logit} if it chooses between two "
            "classes, or --output-kind value if it predicts a number."
        )
    kind = kind or (_KIND_AFTER[activation] if activation else _kind_of(seen))
    if kind == "value":
        return _regression(graph, width, labels, declared)

    if declared.target_mean is not None or declared.target_std is not None:
        raise EdgeuqError("--preprocess scales a target, but this is a classifier. Leave that out.")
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


def _regression(
    graph: ir.Graph, width: int, labels: Sequence[str] | None, declared: Declared
) -> OutputPlan:
    if width > 1:
        raise EdgeuqError(f"The model predicts {width} values a row. {_SINGLE_LABEL_ONLY}")
    if labels is not None:
        raise EdgeuqError("A model that predicts a value has no classes. Leave out --labels.")
    set_output(graph, graph.outputs[0], width)
    mean, std = declared.target_mean or 0.0, declared.target_std or 1.0
    return OutputPlan(
        Output(kind="value", width=1, target_mean=mean, target_std=std), (), "value", 1
    )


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
