"""Bringing a classifier's output to logits, whatever form the source gives it in."""

from collections.abc import Callable
from functools import partial

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.export.assumptions import Assumption
from edgeuq.export.tasks.plan import OutputChange, OutputEvidence, OutputExport, OutputPlan
from edgeuq.graph.passes.outputs import (
    are_shares,
    final_activation,
    set_output,
    to_log_concentrations,
)
from edgeuq.spelling import option
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.summary import Output

_KIND_AFTER = {
    "softmax": "probabilities",
    "log-softmax": "log-probabilities",
    "sigmoid": "probabilities",
    "log-sigmoid": "log-probabilities",
}
# The default first, and how each is computed from the bundle's logs.
_DIRICHLET_FORMS: dict[str, Callable[[Array], Array]] = {
    "concentration": np.exp,
    "log-concentration": np.positive,
    "evidence": np.expm1,
}
_CLEAR_MARGIN = 0.2  # a label that led by less than this may fairly flip


def plan(given: OutputEvidence) -> OutputPlan:
    seen, kind, width = given.seen, given.kind, given.seen.shape[1]
    if kind is not None and kind.startswith("dirichlet"):
        return _dirichlet(given, kind.partition(":")[2] or "concentration")
    activation, before_activation = final_activation(given.graph, given.shapes)
    if activation in ("sigmoid", "log-sigmoid") and width > 1:
        raise OptionError(
            f"The model ends in a sigmoid over {width} outputs, so it is multi-label. "
            f"Use {option('--output-kind', 'multi-label')}."
        )
    if kind is None and width == 1:
        logit = _KIND_AFTER[activation] if activation else "logits"
        raise OptionError(
            f"The model has one output. Add {option('--output-kind', logit)} if it chooses "
            f"between two classes, or {option('--output-kind', 'value')} if it predicts a number."
        )
    found = _KIND_AFTER[activation] if activation else _kind_of(seen, kind)
    if found != (kind or found):
        raise OptionError(
            f"The model's outputs are {found}, not {kind}. Use {option('--output-kind', found)}; "
            f"if each output is a label of its own, use {option('--output-kind', 'multi-label')}."
        )
    holds = "logits" if activation else found
    set_output(given.graph, before_activation, width, holds=holds, binary=width == 1)
    output = Output(kind="logits", width=max(width, 2), normalised=holds != "logits")
    is_said = kind or found != "logits" or getattr(given.config, "problem_type", None)
    assumed = () if is_said else (Assumption("one label a row", "--output-kind", "multi-label"),)
    labels = given.label_names(output.width)
    return OutputPlan(output, labels, partial(_as_source, found, width), assumed)


def change(expected: Array, found: Array) -> OutputChange:
    expected, found = softmax(expected), softmax(found)
    runner_up, top = np.sort(expected, axis=1)[:, -2:].T
    same = expected.argmax(axis=1) == found.argmax(axis=1)
    return OutputChange(np.abs(found - expected).max(axis=1), same, top - runner_up > _CLEAR_MARGIN)


def _as_source(kind: str, width: int, logits: Array) -> Array:
    if kind == "logits":
        return logits[..., 1:] - logits[..., :1] if width == 1 else logits
    chances = softmax(logits)[..., -width:]
    return chances if kind == "probabilities" else np.log(chances + 1e-300)


def _dirichlet(given: OutputEvidence, form: str) -> OutputPlan:
    graph, width = given.graph, given.seen.shape[1]
    labels = given.label_names(width)
    if width < 2:
        raise OptionError("A Dirichlet has an output for each class, and the model has only one.")
    if form != "log-concentration" and given.seen.min() < 0:
        raise OptionError(
            f"The model gives negative outputs, which cannot be a Dirichlet's {form}. If they are "
            f"logs, use {option('--output-kind', 'dirichlet:log-concentration')}."
        )
    set_output(graph, graph.outputs[0], width)
    to_log_concentrations(graph, form)
    return OutputPlan(Output(kind="dirichlet", width=width), labels, _DIRICHLET_FORMS[form])


def _kind_of(seen: Array, declared: str | None = None) -> str:
    """Outputs that always sum to 1 are probabilities, however the model computed them."""
    with np.errstate(over="ignore"):
        candidates = {"probabilities": seen, "log-probabilities": np.exp(seen)}
    for kind, chances in candidates.items():
        sums_to_one = np.allclose(chances.sum(axis=1), 1, atol=1e-4)
        is_binary = seen.shape[1] == 1 and kind == declared
        if (sums_to_one or is_binary) and are_shares(chances):
            return kind
    return "logits"


EXPORT = OutputExport(
    kinds={
        "logits": (),
        "probabilities": (),
        "log-probabilities": (),
        "dirichlet": tuple(_DIRICHLET_FORMS),
    },
    claims=lambda given: True,
    plan=plan,
    change=change,
)
