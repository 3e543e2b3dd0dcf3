"""An answer is one class of several."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.labels import UNKNOWN, match_labels
from edgeuq.tables.table import show_some
from edgeuq.tasks.classification.curves import first_samples, is_curve
from edgeuq.tasks.classification.dirichlet import Dirichlet
from edgeuq.tasks.classification.metrics import (
    brier_losses,
    log_losses,
)
from edgeuq.tasks.classification.results import SET_RULES, Logits
from edgeuq.tasks.classification.tuning import tune
from edgeuq.tasks.task import Labels, Truth, read_open_truth
from edgeuq.uncertainty.calibration import FAMILIES, Calibration, CalibrationOptions, Tuned
from edgeuq.uncertainty.conformal import (
    SHARE_ROUNDING,
    UNCOVERABLE,
    Cover,
    class_limits,
    conformal_limit,
)
from edgeuq.uncertainty.metrics import binned_gap, confidence_bins
from edgeuq.uncertainty.options import ScoreOptions, check_choice
from edgeuq.uncertainty.reference import HIGH, MOSTLY_HIGH
from edgeuq.uncertainty.summary import Output, Summary


class Classification:
    name = "classification"
    does = "classifies"
    kinds: Mapping[str, type[Summary]] = {"logits": Logits, "dirichlet": Dirichlet}
    lists_labels = False
    fittable: tuple[str, ...] = ("ensemble", "laplace", "bbb", "prior")
    marks: Mapping[str, Sequence[float]] = {"novelty": HIGH, "least_confidence": MOSTLY_HIGH}
    why_not_defer: str | None = None

    def check_scoring(self, options: ScoreOptions) -> None:
        """Every option has a meaning."""

    def faults(self, output: Output, labels: Labels) -> Iterator[str]:
        if len(labels) < 2:
            yield f"gives {output.kind}, but there are no labels"
        elif output.width != len(labels):
            yield "does not have one output per label"

    def describe(self, output: Output, labels: Labels) -> str:
        return "a Dirichlet over " * (output.kind == "dirichlet") + show_some(labels)

    def read_truth(
        self, written: Sequence[str], numbers: Array, labels: Labels, strict: bool = True
    ) -> Truth:
        """Class indices, or `UNKNOWN`."""
        classes = match_labels(written, numbers, labels, strict)
        return Truth(classes, np.where(classes == UNKNOWN, np.array(written, object), ""))

    def read_clusters(self, rows: Rows, labels: Labels) -> Array | None:
        if rows.labels is None:
            return None
        return read_open_truth(self, rows.labels, rows.numbers, labels).values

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
        check_choice("--calibrator", options.calibrator, FAMILIES)

    def tuning_samples(self, raw: Logits, tuning_rows: int) -> Array:
        return first_samples(raw.draws.samples, tuning_rows)

    def tune(self, raw: Logits, truth: Array, family: str, groups: Array) -> Tuned:
        return tune(raw.draws.samples, truth, family, groups)

    def misfit(self, summary: Logits, truth: Array) -> Array:
        return np.nan_to_num(log_losses(summary.probabilities, truth))

    def stored_truth(self, truth: Array) -> Array:
        return truth

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]:
        has_biases = fit.calibrator.shape == (1 + len(labels),) and fit.calibrator[0] > 0
        if fit.calibrator.size and not (has_biases if fit.biased else is_curve(fit.calibrator)):
            yield "its calibrator is not one for logits"
        is_indices = fit.truth.dtype.kind == "i" and fit.truth.ndim == 1
        if not is_indices or not np.isin(fit.truth, range(UNKNOWN, len(labels))).all():
            yield "it holds a class that the model does not have"
        if fit.sets not in SET_RULES:
            yield "its set rule is unknown"

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        if (coverage := options.coverage) is None:
            return None
        scores, groups = fit.nonconformity, fit.tested_groups
        if fit.per_class:
            limits = class_limits(scores, fit.truth, len(labels), coverage, groups, SHARE_ROUNDING)
            return Cover(limits, fit.sets, options.keep_top)
        if (limit := conformal_limit(scores, coverage, groups, SHARE_ROUNDING)) >= UNCOVERABLE:
            raise OptionError(
                f"No set can reach a coverage of {coverage}: {np.mean(fit.truth == UNKNOWN):.1%} "
                "of the calibration rows have a class that the model lacks. Ask for less."
            )
        return Cover(limit, fit.sets, options.keep_top)

    def answers(self, prediction: Array, labels: Labels) -> Array:
        names, places = np.unique(prediction, return_inverse=True)
        indices = np.array([labels.index(name) for name in names], int)[places]
        return np.asarray(indices[:, None] == np.arange(len(labels)))

    def count_answers(self, labels: Labels) -> int:
        return len(labels)

    def outcomes(self, summary: Logits, truth: Array) -> dict[str, Array]:
        return {
            "correct": summary.predicted_class == truth,
            "confidence": summary.confidence,
            "nll": log_losses(summary.probabilities, truth),
            "brier": brier_losses(summary.probabilities, truth),
        }

    def figures(self, outcomes: Mapping[str, Array], labels: Labels) -> dict[str, float]:
        correct, confidence = outcomes["correct"], outcomes["confidence"]
        return {
            "accuracy": float(correct.mean()),
            "ECE": binned_gap(confidence_bins(confidence), correct - confidence),
            "NLL": float(np.nanmean(outcomes["nll"])),
            "Brier": float(outcomes["brier"].mean()),
        }
