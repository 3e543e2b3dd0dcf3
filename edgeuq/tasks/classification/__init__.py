"""An answer is one class of several."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.labels import match_labels
from edgeuq.tables.table import show_some
from edgeuq.tasks.classification.curves import PIECES, is_curve, tune_curve
from edgeuq.tasks.classification.dirichlet import Dirichlet
from edgeuq.tasks.classification.metrics import (
    accuracy,
    brier_score,
    expected_calibration_error,
    negative_log_likelihood,
)
from edgeuq.tasks.classification.results import Logits
from edgeuq.tasks.classification.sets import SET_RULES, class_limits
from edgeuq.tasks.task import Labels
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.conformal import Cover, conformal_limit
from edgeuq.uncertainty.options import ScoreOptions, check_choice
from edgeuq.uncertainty.summary import Output, Summary


class Classification:
    name = "classification"
    first_format = 1
    does = "classifies"
    kinds: Mapping[str, type[Summary]] = {"logits": Logits, "dirichlet": Dirichlet}
    lists_labels = False
    fittable: tuple[str, ...] = ("ensemble", "laplace", "bbb", "prior")
    why_not_defer: str | None = None

    def faults(self, output: Output, labels: Labels) -> Iterator[str]:
        if len(labels) < 2:
            yield f"gives {output.kind}, but there are no labels"
        elif output.width != len(labels):
            yield "does not have one output per label"

    def describe(self, output: Output, labels: Labels) -> str:
        return "a Dirichlet over " * (output.kind == "dirichlet") + show_some(labels)

    def read_truth(self, written: Sequence[str], numbers: Array, labels: Labels) -> Array:
        """Class indices."""
        return match_labels(written, numbers, labels)

    def read_groups(self, rows: Rows, labels: Labels) -> Array | None:
        return None if rows.labels is None else match_labels(rows.labels, rows.numbers, labels)

    def head_output(self, method: str, kind: str | None, labels: Labels, has_ood: bool) -> Output:
        kind = kind or ("dirichlet" if method == "prior" else "logits")
        if kind not in self.kinds:
            raise OptionError(
                f"A head for this model cannot give {kind!r}. Use "
                f"{option('--output-kind', 'logits')} or dirichlet."
            )
        if kind == "dirichlet" and not has_ood:
            raise OptionError(
                "A prior network learns to be flat on rows unlike the data. Give some with "
                f"{option('--ood', 'FILE')}."
            )
        if kind != "dirichlet" and has_ood:
            raise OptionError(
                f"Only a Dirichlet head trains on {option('--ood')}. Leave it out, or fit prior."
            )
        return Output(kind=kind, width=len(labels))

    def check_calibration(self, options: CalibrationOptions) -> None:
        check_choice("--sets", options.sets, SET_RULES)
        check_choice("--calibrator", options.calibrator, PIECES)

    def tune(self, raw: Logits, truth: Array, family: str) -> tuple[Array, str]:
        return tune_curve(raw.draws.samples, truth, family)

    def stored_truth(self, truth: Array) -> Array:
        return truth

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]:
        if fit.calibrator.size and not is_curve(fit.calibrator):
            yield "its calibrator is not one for logits"
        if fit.truth.dtype.kind != "i" or not np.isin(fit.truth, range(len(labels))).all():
            yield "it holds a class that the model does not have"
        if fit.sets not in SET_RULES:
            yield "its set rule is unknown"

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        if options.coverage is None:
            return None
        limits: Array | float
        if fit.per_class:
            limits = class_limits(fit.nonconformity, fit.truth, len(labels), options.coverage)
        else:
            limits = conformal_limit(fit.nonconformity, options.coverage)
        return Cover(limits, fit.sets, options.keep_top)

    def figures(self, summary: Logits, truth: Array) -> dict[str, float]:
        return {
            "accuracy": accuracy(summary.predicted_class, truth),
            "ECE": expected_calibration_error(summary.probabilities, truth),
            "NLL": negative_log_likelihood(summary.probabilities, truth),
            "Brier": brier_score(summary.probabilities, truth),
        }
