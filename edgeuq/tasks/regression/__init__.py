"""An answer is a number, with as much of its distribution as the method knows."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, RowError
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.numbers import parse_labels
from edgeuq.tables.table import show_some
from edgeuq.tasks.regression.metrics import gaussian_log_losses
from edgeuq.tasks.regression.noise import tune_noise
from edgeuq.tasks.regression.quantiles import Quantiles, are_levels, parse_levels
from edgeuq.tasks.regression.results import Distribution, Gaussian, Value
from edgeuq.tasks.task import Labels, Truth
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions, Tuned
from edgeuq.uncertainty.conformal import Cover, conformal_limit
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.reference import BOTH_WAYS, HIGH, MOSTLY_HIGH
from edgeuq.uncertainty.summary import Output, Summary

_LEVELS = (0.05, 0.5, 0.95)
_WIDTHS = {"value": 1, "gaussian": 2}


class Regression:
    name = "regression"
    does = "predicts a number"
    kinds: Mapping[str, type[Summary]] = {
        "value": Value,
        "gaussian": Gaussian,
        "quantiles": Quantiles,
    }
    lists_labels = False
    fittable: tuple[str, ...] = ("ensemble", "laplace", "bbb", "gaussian", "quantile")
    marks: Mapping[str, Sequence[float]] = {
        "novelty": HIGH,
        "std": MOSTLY_HIGH,
        "prediction": BOTH_WAYS,
    }

    @property
    def why_not_defer(self) -> str:
        return (
            f"{option('--max-error')} bounds a share of wrong labels, and this model predicts a "
            f"number. Use {option('--coverage')}, and defer the rows whose interval is too wide."
        )

    def check_scoring(self, options: ScoreOptions) -> None:
        if options.max_error is not None:
            raise OptionError(self.why_not_defer)
        if options.max_miss:
            raise OptionError(
                f"{option('--max-miss')} bounds the missed rows of a label, and this model "
                f"predicts a number. Use {option('--coverage')}, and act on the rows whose "
                "interval reaches the value that matters."
            )
        if options.top_classes:
            raise OptionError(
                f"This model predicts a number, so it has no classes. Leave out "
                f"{option('--top-classes')}."
            )

    def faults(self, output: Output, labels: Labels) -> Iterator[str]:
        width = _WIDTHS.get(output.kind, len(output.levels))
        if labels or output.width != width or output.target_std <= 0:
            yield f"has labels, a width or a target scale that {output.kind} cannot have"
        if output.kind == "quantiles" and not are_levels(output.levels):
            yield "has quantile levels that do not ascend through 0.5, between 0 and 1"

    def describe(self, output: Output, labels: Labels) -> str:
        if output.kind == "quantiles":
            return f"the quantiles {show_some([str(level) for level in output.levels])}"
        return "a number" if output.kind == "value" else "a number and its variance"

    def read_truth(
        self, written: Sequence[str], numbers: Array, labels: Labels, strict: bool = True
    ) -> Truth:
        return Truth(parse_targets(written, numbers), np.full(len(written), "", object))

    def read_clusters(self, rows: Rows, labels: Labels) -> Array:
        return np.zeros(len(rows))

    def head_output(self, method: str, kind: str | None, labels: Labels, has_ood: bool) -> Output:
        kind = kind or ("quantiles" if method == "quantile" else "gaussian")
        name, colon, levels = kind.partition(":")
        if kind not in _WIDTHS and name != "quantiles":
            raise OptionError(
                f"A head for this model cannot give {kind!r}. Use "
                f"{option('--output-kind', 'gaussian')}, value or quantiles:Q,Q,..."
            )
        if has_ood:
            raise OptionError(
                f"Only a classifier's Dirichlet head trains on {option('--ood')}. Leave it out."
            )
        if kind in _WIDTHS:
            return Output(kind=kind, width=_WIDTHS[kind])
        ascending = tuple(sorted(parse_levels(levels))) if colon else _LEVELS
        return Output(kind=name, width=len(ascending), levels=ascending)

    def check_calibration(self, options: CalibrationOptions) -> None:
        if options != CalibrationOptions():
            raise OptionError(
                f"This model predicts a number, so leave out {option('--calibrator')}, "
                f"{option('--sets')} and {option('--per-class')}."
            )

    def tuning_samples(self, raw: Distribution, tuning_rows: int) -> Array:
        return raw.draws.samples

    def tune(self, raw: Distribution, truth: Array, family: str, groups: Array) -> Tuned:
        return Tuned(*tune_noise(raw, truth))

    def misfit(self, summary: Distribution, truth: Array) -> Array:
        return np.asarray(np.abs(truth - summary.prediction))

    def stored_truth(self, truth: Array) -> Array:
        """Nothing: a bundle is passed around, and the targets are the user's data."""
        return np.zeros(len(truth), np.int64)

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]:
        if fit.calibrator.size and not (fit.calibrator.shape == (1,) and fit.calibrator[0] > 0):
            yield "its calibrator is not one for a number"

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        if options.coverage is None:
            return None
        return Cover(conformal_limit(fit.nonconformity, options.coverage, fit.tested_groups))

    def answers(self, prediction: Array, labels: Labels) -> Array:
        return np.zeros((len(prediction), 0), bool)

    def count_answers(self, labels: Labels) -> int:
        return 0

    def outcomes(self, summary: Distribution, truth: Array) -> dict[str, Array]:
        return {"error": truth - summary.prediction, "std": summary.std}

    def figures(self, outcomes: Mapping[str, Array]) -> dict[str, float]:
        errors, std = outcomes["error"], outcomes["std"]
        return {
            "RMSE": float(np.sqrt(np.square(errors).mean())),
            "mean std": float(std.mean()),
            "NLL": float(gaussian_log_losses(errors, std).mean()) if std.any() else math.nan,
        }


def parse_targets(written: Sequence[str], rows: Array) -> Array:
    """Regression targets as float64 [n]."""
    values, problems = parse_labels(written)
    if problems:
        at = min(problems)
        raise RowError(f"Row {rows[at]}, label column: {problems[at][1]}.", int(rows[at]))
    return values[:, 0]
