"""A head's raw draws, and the interface through which an output kind reads them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from edgeuq.arrays import Array
from edgeuq.uncertainty.conformal import Cover

PREDICTED = -1.0  # in `passed_over`, where it lies under every floor


@dataclass(frozen=True, kw_only=True)
class Output:
    """What one sample of a head means.

    A Dirichlet is the logs of its concentrations; a Gaussian, its mean and log-variance.
    """

    kind: str  # a task's output kind
    width: int
    levels: tuple[float, ...] = ()  # of the quantiles, ascending
    normalised: bool = False  # the logits are log-probabilities, so their scale is lost
    target_mean: float | tuple[float, ...] = 0.0  # one for all targets, or one for each
    target_std: float | tuple[float, ...] = 1.0


@dataclass(slots=True)
class Draws:
    samples: Array  # [rows, K, outputs]
    noise_free: Array  # [rows, outputs]: with dropout off
    views: dict[str, Array] = field(default_factory=dict)  # each [rows, width], where asked for
    cut: Sequence[int] = ()  # the positions of the rows that were cut to the model's limit
    unscaled: "Draws | None" = None  # as they were before a calibration's scales for the exits
    unseen: Sequence[int] = ()  # the positions of the rows with a category that is unknown

    def take(self, rows: Array) -> "Draws":
        views = {name: view[rows] for name, view in self.views.items()}
        cut = np.flatnonzero(np.isin(rows, self.cut)).tolist()
        return Draws(self.samples[rows], self.noise_free[rows], views, cut)


class Summary(ABC):
    """Draws as one output kind reads them. `truth` is always as the kind's task reads labels.

    Each result field is an attribute, computed when it is first read, so that a caller pays
    only for the measures that it uses.
    """

    answers: tuple[str, ...]  # the fields that come before `uncertainty`

    def __init__(
        self,
        draws: Draws,
        output: Output,
        labels: Array,
        calibrator: Array | None = None,
        raw_information: bool = False,
        keeps_prediction: bool = False,
    ) -> None:
        self.draws = draws
        self.output = output
        self.labels = labels
        self.calibrator = calibrator
        self.raw_information = raw_information
        self.keeps_prediction = keeps_prediction and calibrator is not None

    @classmethod
    def for_one_row(cls, output: Output, sampled: bool) -> "type[Summary]":
        """A kind may have a quicker way for a row that comes alone."""
        return cls

    def uncalibrated(self) -> "Summary":
        if self.calibrator is None and self.draws.unscaled is None:
            return self
        return type(self)(self.draws.unscaled or self.draws, self.output, self.labels)

    @property
    def passed_over(self) -> Array:
        """[rows, labels]: each label's probability, or `PREDICTED`. Only where there are labels."""
        raise NotImplementedError

    @property
    def spans(self) -> Array:
        """[rows, targets]: each interval's width, at a limit of 1. Only where there are targets."""
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def measures(output: Output, sampled: bool, calibrated: bool) -> tuple[str, ...]:
        """The measures that such a head supports, by field name; the default comes first."""

    @abstractmethod
    def mistakes(self, truth: Array) -> Array:
        """Which predictions are wrong: bool [rows]."""

    @abstractmethod
    def nonconformity(self, truth: Array, rule: str) -> Array:
        """How badly each row's truth fits its prediction, with the rows first."""

    @abstractmethod
    def covering(self, cover: Cover) -> dict[str, Array]:
        """The result fields that hold every answer whose nonconformity is within the limits."""
