"""Bringing a multi-label model's output to a logit for each label."""

from collections.abc import Callable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.export.tasks.plan import OutputChange, OutputEvidence, OutputExport, OutputPlan
from edgeuq.graph.edit import Builder
from edgeuq.graph.passes.outputs import are_shares, final_activation, set_output
from edgeuq.spelling import option
from edgeuq.uncertainty.distributions import log_sigmoid, sigmoid
from edgeuq.uncertainty.summary import Output

_AFTER: dict[str, Callable[[Array], Array]] = {
    "logits": np.positive,
    "probabilities": sigmoid,
    "sigmoid": sigmoid,
    "log-sigmoid": log_sigmoid,
}
_CLEAR_MARGIN = 0.1  # a label whose probability lay nearer to a half may fairly flip


def claims(given: OutputEvidence) -> bool:
    activation = final_activation(given.graph, given.shapes)[0]
    return _config_says_so(given) or (activation in _AFTER and given.seen.shape[1] > 1)


def plan(given: OutputEvidence) -> OutputPlan:
    graph, width = given.graph, given.seen.shape[1]
    activation, before_activation = final_activation(graph, given.shapes)
    if activation is not None and activation not in _AFTER:
        raise OptionError(
            "The model ends in a softmax, which shares one probability out among its labels, so "
            f"it cannot be multi-label. Use {option('--output-kind', 'probabilities')}, or export "
            "it without the softmax."
        )
    form = activation or _stated_form(given)
    set_output(graph, before_activation, width)
    if form == "probabilities":
        build, least = Builder(graph), np.finfo(np.float32).tiny
        sides = graph.outputs[0], build("Sub", np.float32(1), graph.outputs[0])
        graph.outputs[:] = [build("Sub", *(build("Log", build("Max", s, least)) for s in sides))]
    output = Output(kind="multi-label", width=width)
    return OutputPlan(output, given.label_names(width), _AFTER[form])


def change(expected: Array, found: Array) -> OutputChange:
    flipped = (expected > 0) != (found > 0)
    expected, found = sigmoid(expected), sigmoid(found)
    was_clear = flipped & (np.abs(expected - 0.5) > _CLEAR_MARGIN)
    return OutputChange(
        np.abs(found - expected).max(axis=1), ~flipped.any(axis=1), was_clear.any(axis=1)
    )


def _config_says_so(given: OutputEvidence) -> bool:
    return getattr(given.config, "problem_type", None) == "multi_label_classification"


def _stated_form(given: OutputEvidence) -> str:
    """For a model that does not end in a sigmoid, but may compute one in its own way."""
    form = (given.kind or "").partition(":")[2] or ("logits" if _config_says_so(given) else "")
    could_be_chances = are_shares(given.seen)
    if not form and could_be_chances:
        raise OptionError(
            "The model does not end in a sigmoid, yet its outputs lie between 0 and 1. Say what "
            f"they are, with {option('--output-kind', 'multi-label:probabilities')} or "
            f"{option('--output-kind', 'multi-label:logits')}."
        )
    if form == "probabilities" and not could_be_chances:
        raise OptionError(
            "The model's outputs do not lie between 0 and 1, so they are not probabilities. Use "
            f"{option('--output-kind', 'multi-label')}."
        )
    return form or "logits"


EXPORT = OutputExport(
    kinds={"multi-label": ("logits", "probabilities")}, claims=claims, plan=plan, change=change
)
