"""What a monitor watches of a model that predicts a number: that number, and its `std`."""

from collections.abc import Mapping, Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tasks.task import Labels
from edgeuq.tasks.watching import Fields, surely_above, surely_below
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.reference import BOTH_WAYS, HIGH, MOSTLY_HIGH
from edgeuq.uncertainty.summary import Output

_WRITTEN = 2e-6  # of each number's size; a narrow interval is a difference of large ones


class ValueWatch:
    @property
    def marks(self) -> Mapping[str, Sequence[float]]:
        return {"novelty": HIGH, "std": MOSTLY_HIGH, "prediction": BOTH_WAYS}

    def name_answers(self, labels: Labels) -> list[str]:
        return []

    def answers(self, prediction: Array, labels: Labels) -> Array:
        return np.zeros((len(prediction), 0), bool)

    def true_answers(self, truth: Array, labels: Labels) -> Array:
        return self.answers(truth, labels)

    def coverage_rows(self, fit: Calibration, labels: Labels) -> Array:
        return np.array([len(fit.nonconformity)])

    def uncovered(self, fields: Fields, truth: Array, per_class: bool) -> Array:
        return np.asarray((truth < fields["lower"]) | (truth > fields["upper"]), float)[:, None]

    def covered_otherwise(self, fields: Fields, cover: Cover, output: Output) -> Array:
        size = np.abs(fields["prediction"])
        reach = 2 * fields.get("std", np.zeros(len(size)))
        if output.levels:
            reach = fields[f"q{output.levels[-1]}"] - fields[f"q{output.levels[0]}"]
        width, expected = fields["upper"] - fields["lower"], cover.limits * reach
        slack = _WRITTEN * (size + output.target_std) * (1 + cover.limits)
        return surely_above(width, expected + slack) | surely_below(width, expected - slack)

    def calibrated_otherwise(
        self, fields: Fields, calibrator: Array | None, output: Output
    ) -> Array:
        """Only a head that gives a bare value shows it: its noise is the calibrator itself."""
        if output.kind != "value" or calibrator is None:
            return np.zeros(len(fields["prediction"]), bool)
        noise, expected = fields["aleatoric_std"], np.sqrt(calibrator[0])
        return surely_above(noise, expected) | surely_below(noise, expected)


WATCH = ValueWatch()
