"""An answer is a number, with as much of its distribution as the method knows."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.table import show_some
from edgeuq.tasks.regression.metrics import gaussian_log_losses
from edgeuq.tasks.regression.noise import tune_noise
from edgeuq.tasks.regression.quantiles import Quantiles, are_levels, parse_levels
from edgeuq.tasks.regression.results import Distribution, Gaussian, Value
from edgeuq.tasks.regression.targets import parse_targets
from edgeuq.tasks.regression.widths import cover_within_width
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
            f"number. Use {option('--coverage')} with {option('--max-width')}, which defers the "
            "rows whose interval is too wide."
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
        scales = {np.shape(output.target_mean), np.shape(output.target_std)}
        if output.kind == "value" and len(labels) > 1:
            width, labels, scales = len(labels), (), scales - {(len(labels),)}
        if labels or output.width != width or scales - {()} or np.min(output.target_std) <= 0:
            yield f"has labels, a width or a target scale that {output.kind} cannot have"
        if output.kind == "quantiles" and not are_levels(output.levels):
            yield "has quantile levels that do not ascend through 0.5, between 0 and 1"

    def describe(self, output: Output, labels: Labels) -> str:
        if output.kind == "quantiles":
            return f"the quantiles {show_some([str(level) for level in output.levels])}"
        if labels:
            return f"{len(labels):,} targets ({show_some(labels)})"
        return "a number" if output.kind == "value" else "a number and its variance"

    def read_truth(
        self, written: Sequence[str], numbers: Array, labels: Labels, strict: bool = True
    ) -> Truth:
        return Truth(parse_targets(written, numbers, labels), np.full(len(written), "", object))

    def read_clusters(self, rows: Rows, labels: Labels) -> Array:
        return np.zeros(len(rows))

    def head_output(self, method: str, kind: str | None, labels: Labels, has_ood: bool) -> Output:
        if labels:
            raise OptionError(
                "A fitted head predicts one target, and this model has several. For widths that "
                f"vary, use {option('--method', 'mc')}, or export several models as an ensemble."
            )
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
        return tune_noise(raw, truth)

    def misfit(self, summary: Distribution, truth: Array) -> Array:
        """Of several targets the geometric mean, in which no unit outweighs another."""
        errors = np.abs(truth - summary.prediction)
        return np.asarray(
            np.exp(np.log(errors + 1e-30).mean(axis=1)) if errors.ndim > 1 else errors
        )

    def stored_truth(self, truth: Array) -> Array:
        """Nothing: a bundle is passed around, and the targets are the user's data."""
        return np.zeros(len(truth), np.int64)

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]:
        targets, factors = len(labels) or 1, fit.calibrator
        if factors.size and not (factors.shape == (targets,) and factors.min() > 0):
            yield "its calibrator is not one for a number"
        if fit.spans is not None and (fit.spans.shape[1] != targets or fit.spans.min() <= 0):
            yield "its widths are not those of this model's intervals"

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        if options.coverage is None:
            return None
        if options.max_width is not None:
            return cover_within_width(fit, options, labels)
        return Cover(conformal_limit(fit.nonconformity, options.coverage, fit.tested_groups))

    def answers(self, prediction: Array, labels: Labels) -> Array:
        return np.zeros((len(prediction), 0), bool)

    def count_answers(self, labels: Labels) -> int:
        return 0

    def outcomes(self, summary: Distribution, truth: Array) -> dict[str, Array]:
        return {"error": truth - summary.prediction, "std": summary.std}

    def figures(self, outcomes: Mapping[str, Array], labels: Labels) -> dict[str, float]:
        errors, std = (outcomes[name].reshape(len(outcomes[name]), -1) for name in ("error", "std"))
        sizes = np.sqrt(np.square(errors).mean(axis=0)).tolist()
        titles = [f"RMSE of {name}" for name in labels] or ["RMSE"]
        losses = gaussian_log_losses(errors, std).sum(axis=1)
        return {
            **dict(zip(titles, sizes, strict=True)),
            **({} if labels else {"mean std": float(std.mean())}),
            "NLL": float(losses.mean()) if std.any() else math.nan,
        }
