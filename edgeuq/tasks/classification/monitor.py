"""What a monitor watches of a classifier: its confidence, and its mix of classes."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks.classification.curves import apply_curve
from edgeuq.tasks.classification.results import SET_RULES
from edgeuq.tasks.task import Labels
from edgeuq.tasks.watching import Fields, LabelsWatch, surely_above, surely_below
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.summary import Output

_LEAST_PROBABILITY = 1e-7  # pandas saves ten decimals, so the log of a smaller one is lost
_TIE = 0.01  # classes this near each other may have been rounded into another order


class ClassWatch(LabelsWatch):
    def name_answers(self, labels: Labels) -> list[str]:
        return [repr(label) for label in labels]

    def answers(self, prediction: Array, labels: Labels) -> Array:
        names, places = np.unique(prediction, return_inverse=True)
        return self.true_answers(np.array([labels.index(n) for n in names], int)[places], labels)

    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return np.asarray(truth[:, None] == np.arange(len(labels)))

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        sets = fields["set"]
        return self.left_out(sets, truth[:, None] == np.arange(sets.shape[1]), per_class)

    def covered_otherwise(self, fields: Fields, cover: Cover, output: Output) -> Array:
        sets, probabilities = fields["set"], fields["probabilities"]
        known = np.nan_to_num(probabilities)
        scores = np.where(np.isnan(probabilities), np.nan, SET_RULES[cover.rule](known))
        slack = _TIE * known  # a score near 1 has lost the digits of its own probability
        if cover.rule != "lac":
            ascending = np.sort(known, axis=1)
            ties = np.diff(ascending, axis=1) < _TIE * ascending[:, 1:]
            slack = _TIE + (ascending[:, 1:] * ties).sum(axis=1, keepdims=True)
        is_kept = cover.keep_top & ~surely_below(known, known.max(axis=1, keepdims=True))
        wrongly_in = sets & ~is_kept & surely_above(scores - slack - cover.limits, 0)
        wrongly_out = ~sets & surely_below(scores + slack - cover.limits, 0)
        is_emptied = cover.keep_top & ~sets.any(axis=1)
        return np.asarray((wrongly_in | wrongly_out).any(axis=1) | is_emptied)

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Undoing the calibrator gives the logits back, and `pl_variance` tells their spread."""
        probabilities = fields["probabilities"]
        is_told = np.asarray((probabilities >= _LEAST_PROBABILITY).all(axis=1))
        is_told &= "pl_variance" in fields
        if not is_told.any():
            return is_told
        logs = np.log(np.where(is_told[:, None], probabilities, 1.0))
        spread = _uncalibrated(logs, calibrator).std(axis=1)
        stated = np.sqrt(np.abs(fields["pl_variance"]))
        return np.asarray(is_told & ~np.isclose(spread, stated, rtol=0.02, atol=0.02))


def _uncalibrated(logs: Array, calibrator: Array | None) -> Array:
    if calibrator is None:
        return logs
    if calibrator.ndim == 1:  # a temperature and biases
        return np.asarray((logs - calibrator[1:]) / calibrator[0])
    starts, slopes = calibrator
    return apply_curve(logs, np.array([-apply_curve(-starts, calibrator), 1 / slopes]))


WATCH = ClassWatch()
