"""An answer is a list: any number of the model's labels, or none."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.table import show_some
from edgeuq.tasks.multi_label.labels import read_label_lists
from edgeuq.tasks.multi_label.metrics import f1_scores, gaps_by_bin
from edgeuq.tasks.multi_label.results import LabelLogits, true_labels
from edgeuq.tasks.multi_label.scaling import label_losses, tune_scales
from edgeuq.tasks.task import Labels, Truth, read_open_truth
from edgeuq.uncertainty.calibration import FAMILIES, Calibration, CalibrationOptions, Tuned
from edgeuq.uncertainty.conformal import Cover, class_limits, recall_limit
from edgeuq.uncertainty.evidence import among
from edgeuq.uncertainty.options import ScoreOptions, check_choice
from edgeuq.uncertainty.reference import HIGH, MOSTLY_HIGH
from edgeuq.uncertainty.summary import Output, Summary


class MultiLabel:
    name = "multi-label"
    does = "gives several labels a row"
    kinds: Mapping[str, type[Summary]] = {"multi-label": LabelLogits}
    lists_labels = True
    fittable: tuple[str, ...] = ("ensemble", "laplace", "bbb")
    marks: Mapping[str, Sequence[float]] = {"novelty": HIGH, "least_confidence": MOSTLY_HIGH}
    why_not_defer: str | None = None

    def check_scoring(self, options: ScoreOptions) -> None:
        """Every option has a meaning."""

    def faults(self, output: Output, labels: Labels) -> Iterator[str]:
        if not labels or output.width != len(labels):
            yield "does not have one output per label"

    def describe(self, output: Output, labels: Labels) -> str:
        return f"any number of {show_some(labels)}"

    def read_truth(
        self, written: Sequence[str], numbers: Array, labels: Labels, strict: bool = True
    ) -> Truth:
        """Bool [rows, labels]."""
        return Truth(*read_label_lists(written, numbers, labels, strict))

    def read_clusters(self, rows: Rows, labels: Labels) -> Array | None:
        """Each row's rarest label, which says most about it. Rows without one go together."""
        if rows.labels is None:
            return None
        truth = read_open_truth(self, rows.labels, rows.numbers, labels).values
        rarest = np.where(truth, truth.sum(axis=0), np.inf).argmin(axis=1)
        return np.where(truth.any(axis=1), rarest, -1)

    def head_output(self, method: str, kind: str | None, labels: Labels, has_ood: bool) -> Output:
        if has_ood or kind not in (None, *self.kinds):
            raise OptionError(
                f"This model {self.does}, so its heads give a logit for each, and never a "
                f"Dirichlet. Leave out {option('--output-kind')} and {option('--ood')}."
            )
        return Output(kind="multi-label", width=len(labels))

    def check_calibration(self, options: CalibrationOptions) -> None:
        check_choice("--calibrator", options.calibrator, FAMILIES)
        if options.sets != "lac":
            raise OptionError(
                f"This model {self.does}, so their probabilities do not add up to 1 as other "
                f"sets need. Leave out {option('--sets')}."
            )

    def tuning_samples(self, raw: LabelLogits, tuning_rows: int) -> Array:
        return raw.raw_logits[:, None]

    def tune(self, raw: LabelLogits, truth: Array, family: str, groups: Array) -> Tuned:
        return tune_scales(raw.raw_logits, truth, family, groups)

    def misfit(self, summary: LabelLogits, truth: Array) -> Array:
        return np.asarray(label_losses(summary.logits, truth).sum(axis=1))

    def stored_truth(self, truth: Array) -> Array:
        return true_labels(truth)

    def calibration_faults(self, fit: Calibration, labels: Labels) -> Iterator[str]:
        has_shape = fit.calibrator.shape == (2, len(labels))
        if fit.calibrator.size and not (has_shape and fit.calibrator[0].min() > 0):
            yield "its calibrator is not one for these labels"
        is_listed = fit.truth.dtype.kind == "i" and fit.truth.ndim == 2
        if not is_listed or not np.isin(fit.truth, range(-1, len(labels))).all():
            yield "it holds a label that the model does not have"

    def cover(self, fit: Calibration, options: ScoreOptions, labels: Labels) -> Cover | None:
        if options.coverage is None:
            return None
        is_label, groups = fit.truth >= 0, fit.tested_groups
        limits: Array | float
        if fit.per_class:
            scores, truth = fit.nonconformity[is_label], fit.truth[is_label]
            groups = among(groups, is_label.nonzero()[0])
            limits = class_limits(scores, truth, len(labels), options.coverage, groups)
        else:
            limits = recall_limit(fit.nonconformity, is_label, options.coverage, groups)
        return Cover(limits, keep_top=options.keep_top)

    def answers(self, prediction: Array, labels: Labels) -> Array:
        """The last is that of a row without any label."""
        return np.column_stack([prediction, ~prediction.any(axis=1)])

    def count_answers(self, labels: Labels) -> int:
        return len(labels) + 1

    def outcomes(self, summary: LabelLogits, truth: Array) -> dict[str, Array]:
        return {
            "hits": (summary.prediction & truth).sum(axis=1),
            "sizes": summary.prediction.sum(axis=1) + truth.sum(axis=1),
            "gaps": gaps_by_bin(summary.probabilities, truth),
            "nll": label_losses(summary.logits, truth).sum(axis=1),
        }

    def figures(self, outcomes: Mapping[str, Array], labels: Labels) -> dict[str, float]:
        return {
            "micro-F1": f1_scores(outcomes["hits"], outcomes["sizes"])["micro_f1"],
            "ECE": float(np.abs(outcomes["gaps"].mean(axis=0)).sum()),
            "NLL": float(outcomes["nll"].mean()),
        }
