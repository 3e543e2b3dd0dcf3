"""What a monitor watches of a multi-label model: its confidence, and how often each label comes."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks.task import Labels
from edgeuq.tasks.watching import Fields, LabelsWatch, surely_above, surely_below
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.distributions import sigmoid
from edgeuq.uncertainty.summary import Output


class LabelListWatch(LabelsWatch):
    def name_answers(self, labels: Labels) -> list[str]:
        return [*map(repr, labels), "no label"]

    def answers(self, prediction: Array, labels: Labels) -> Array:
        return np.column_stack([prediction, ~prediction.any(axis=1)])

    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return self.answers(truth, labels)

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        return self.left_out(fields["set"], truth, per_class)

    def covered_otherwise(self, fields: Fields, cover: Cover, output: Output) -> Array:
        sets, probabilities = fields["set"], fields["probabilities"]
        least, is_kept = sigmoid(-np.asarray(cover.limits)), fields["prediction"] & cover.keep_top
        wrongly_in = sets & ~is_kept & surely_below(probabilities, least)
        wrongly_out = ~sets & (is_kept | surely_above(probabilities, least))
        return np.asarray((wrongly_in | wrongly_out).any(axis=1))

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """None: every field of a single sample is calibrated, so none shows what went in."""
        return np.zeros(len(fields["prediction"]), bool)


WATCH = LabelListWatch()
