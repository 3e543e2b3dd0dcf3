"""The shortest way to score one row of a small model, which Python's calls would outweigh."""

from collections.abc import Callable
from copy import copy
from math import isfinite
from typing import Any, cast

import numpy as np

from edgeuq.arrays import Array, is_finite
from edgeuq.backports import cached_property
from edgeuq.modalities.tabular.preprocessor import NumberPreprocessor
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.rules import ResultRules
from edgeuq.tasks.classification.results import FewLogits, weigh_few
from edgeuq.uncertainty.limits import UNCERTAIN
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws, Summary

# Gives None for a row that must take the usual way, which also words any error.
OneRow = Callable[[Array], Scores | None]


def shortest_way(rules: ResultRules, engine: Engine, method: Method) -> OneRow | None:
    """For a row that already is the model's input."""
    prepare, whole = engine.prepare, method.whole
    if whole is None or rules.views or not isinstance(prepare, NumberPreprocessor):
        return None
    if prepare.unscaled_form is None or rules.bundle.manifest.table:
        return None
    name, (dtype, shape) = rules.bundle.manifest.inputs[0].name, prepare.unscaled_form
    form, is_sampled = (dtype, (1, *shape)), method.draws > 1

    def drawn(outputs: Array) -> Draws:
        return Draws(outputs[:, 1:] if is_sampled else outputs, outputs[:, 0], {})

    def summarised(outputs: Array) -> Scores | None:
        return rules.summarise(drawn(outputs)) if is_finite(outputs) else None

    finish = _deciding(rules, lambda outputs: rules.summary_of(drawn(outputs))) or summarised
    return lambda row: (
        finish(whole({name: row})) if (row.dtype, row.shape) == form and is_finite(row) else None
    )


def _deciding(rules: ResultRules, summary_of: Callable[[Array], Summary]) -> OneRow | None:
    """Where a plain pass has only a limit on errors, `prediction` and `defer` need no summary."""
    deferral, labels, shape = rules.deferral, rules.labels, rules.shape
    is_plain = rules.kind_of_one_row is FewLogits and rules.measure == "least_confidence"
    if not (is_plain and deferral and deferral.is_by_uncertainty_alone) or rules.cover:
        return None
    calibrator = [] if rules.calibrator is None else rules.calibrator.tolist()
    keeps, threshold = rules.keeps_prediction, cast(float, deferral.uncertain_above)
    predictions = list(labels[:, None])
    decisions = [(np.array([bool(why)]), np.array([why], object)) for why in (None, UNCERTAIN)]

    def decided(outputs: Array) -> Scores | None:
        if not isfinite(sum(logits := outputs.tolist()[0][0])):
            return None
        chosen, doubt, _ = weigh_few(logits, calibrator, keeps)
        defer, reason = decisions[doubt > threshold]
        summary: Any = _LateSummary(predictions[chosen].copy(), summary_of, outputs)
        return Scores(summary, {"defer": defer.copy(), "defer_reason": reason.copy()}, shape)

    return decided


class _LateSummary:
    """Stands for a summary, which is made when any other field is first read."""

    def __init__(self, prediction: Array, make: Callable[[Array], Summary], outputs: Array) -> None:
        self.prediction, self._make, self._outputs = prediction, make, outputs

    @cached_property
    def _summary(self) -> Summary:
        return self._make(self._outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._summary, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return copy, (self._summary,)
