"""The `value` output kind: one number a row, in the target's units."""

from functools import cached_property

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Head
from edgeuq.uncertainty.summary import Summary


class Value(Summary):
    task = "regression"
    answers = ("prediction",)

    @staticmethod
    def measures(head: Head) -> tuple[str, ...]:
        return ("std", "epistemic_std") if head.sampler != "none" else ()

    @cached_property
    def _values(self) -> Array:
        scaled = self.draws.samples[:, :, 0].astype(np.float64)
        return scaled * self.output.target_std + self.output.target_mean

    @cached_property
    def prediction(self) -> Array:
        return np.asarray(self._values.mean(axis=1))

    @cached_property
    def epistemic_std(self) -> Array:
        return np.asarray(self._values.std(axis=1))

    @property
    def std(self) -> Array:
        return self.epistemic_std
