"""What a model's outputs mean, and all that tells it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, OptionError, warn
from edgeuq.export.assumptions import Assumption
from edgeuq.export.preprocess_file import TargetKeys
from edgeuq.export.sources.source import StoredLabels
from edgeuq.graph.shapes import Shapes
from edgeuq.spelling import option
from edgeuq.tables.table import show_some
from edgeuq.uncertainty.summary import Output

ONE_ANSWER_ONLY = "edgeuq scores models that give a row's class, its labels or its values."


@dataclass(frozen=True)
class OutputPlan:
    output: Output
    labels: tuple[str, ...]
    as_source: Callable[[Array], Array]  # the bundle's outputs in the source's own terms
    assumed: tuple[Assumption, ...] = ()


@dataclass(frozen=True, kw_only=True)
class OutputEvidence:
    """All that tells what a model's outputs mean."""

    graph: ir.Graph
    shapes: Shapes
    seen: Array  # [rows, outputs]: the source's, on some rows
    kind: str | None  # as --output-kind takes it
    labels: Sequence[str] | None
    config: Any
    target: TargetKeys
    stored_labels: StoredLabels | None = None

    def label_names(self, count: int) -> tuple[str, ...]:
        if self.target != TargetKeys():
            raise OptionError(
                f"{option('--preprocess')} scales a target, but this is a classifier. Leave that "
                "out."
            )
        return self.names(count)

    def names(self, count: int) -> tuple[str, ...]:
        """Of its classes, or of its targets."""
        return _labels(self.labels, self.own_labels(count).names, count)

    def own_labels(self, count: int) -> StoredLabels:
        """The source's names for `count` classes, or else their numbers."""
        by_index = getattr(self.config, "id2label", None) or {}
        if self.stored_labels is not None and len(self.stored_labels.names) == count:
            return self.stored_labels
        names = tuple(str(by_index.get(index)) for index in range(count))
        if by_index.keys() != set(range(count)):
            names = tuple(map(str, range(count)))
        elif names != tuple(f"LABEL_{index}" for index in range(count)):
            return StoredLabels(names)
        noun = "targets" if self.kind == "value" else "classes"
        what = f"the {noun} have no names, and are numbered in the order of the outputs"
        return StoredLabels(names, (Assumption(what, "--labels", "A,B"),))


class OutputChange(NamedTuple):
    """Between the outputs of two precisions, for each row."""

    size: Array  # in probability, or as a share of the values' spread
    same: Array | None = None  # whether the answer stays, where answers are labels
    is_clear: Array | None = None  # whether it led by so much that it should have


@dataclass(frozen=True, kw_only=True)
class OutputExport:
    """What an export needs of a task."""

    kinds: Mapping[str, Sequence[str]]  # for --output-kind, with what may follow a colon
    claims: Callable[[OutputEvidence], bool]  # a model for which no kind was given
    plan: Callable[[OutputEvidence], OutputPlan]  # also rewrites the graph's output to match
    change: Callable[[Array, Array], OutputChange]
    # How many numbers a kind has, where each may come as an output of its own.
    columns: Callable[[str], int] = lambda kind: 0


def output_width(seen: Array, rows: int) -> int:
    if seen.shape[:1] != (rows,):
        raise EdgeuqError(
            f"For {rows} rows, the model gives an output of shape {list(seen.shape)}. "
            "It must take and give the batch as its first axis."
        )
    if sum(size > 1 for size in seen.shape[1:]) > 1:
        raise EdgeuqError(
            f"The model gives scores of shape {list(seen.shape[1:])} for each row, as in token "
            f"tagging, generation or segmentation. {ONE_ANSWER_ONLY}"
        )
    return math.prod(seen.shape[1:])


def _labels(given: Sequence[str] | None, own: tuple[str, ...], count: int) -> tuple[str, ...]:
    if given is not None:
        names = tuple(map(str, given))
        if len(names) != count or len(set(names)) != count or "" in names:
            raise EdgeuqError(
                f"The model has {count} classes, so {option('--labels')} needs {count} different "
                f"names, in the order of its outputs; it has {len(set(names) - {''})}."
            )
        if names != own and set(names) == set(own) and own != tuple(map(str, range(count))):
            warn(
                f"{option('--labels')} has the source's own names in another order, which renames "
                f"the outputs. Leave it out, unless that order ({show_some(own)}) is wrong."
            )
        return names
    # ImageNet has two classes called "crane", and a result needs a name for each.
    uses = Counter(own)
    return tuple(f"{name} ({i})" if uses[name] > 1 else name for i, name in enumerate(own))
