"""A head's raw draws, and the interface through which an output kind reads them."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from edgeuq.arrays import Array
from edgeuq.bundle import Head, Output
from edgeuq.uncertainty.conformal import Cover


@dataclass(slots=True)
class Draws:
    samples: Array  # [rows, K, outputs]
    noise_free: Array  # [rows, outputs]: with dropout off
    views: dict[str, Array] = field(default_factory=dict)  # each [rows, width], where asked for
    truncated: int = 0  # how many texts were cut to the model's limit

    def take(self, rows: Array) -> "Draws":
        views = {name: view[rows] for name, view in self.views.items()}
        return Draws(self.samples[rows], self.noise_free[rows], views)


class Summary:
    """Draws as one output kind reads them.

    Each result field is an attribute, computed when it is first read, so that a caller pays
    only for the measures that it uses.
    """

    task: ClassVar[Literal["classification", "regression"]]
    answers: tuple[str, ...]  # the fields that come before `uncertainty`

    def __init__(
        self, draws: Draws, output: Output, labels: Array, calibrator: Array | None = None
    ) -> None:
        self.draws = draws
        self.output = output
        self.labels = labels
        self.calibrator = calibrator

    def uncalibrated(self) -> "Summary":
        return self if self.calibrator is None else type(self)(self.draws, self.output, self.labels)

    @staticmethod
    def measures(head: Head, calibrated: bool = False) -> tuple[str, ...]:
        """The measures that such a head supports, by field name; the default comes first."""
        return ()

    # A kind that defines the rest can be calibrated. `truth` holds class indices or targets.

    @staticmethod
    def accepts(calibrator: Array) -> bool:
        """Whether a stored array is a calibrator for this kind."""
        return False

    def mistakes(self, truth: Array) -> Array:
        """Which predictions are wrong: bool [rows]."""
        raise NotImplementedError

    def nonconformity(self, truth: Array, rule: str) -> Array:
        """How badly each row's truth fits its prediction: [rows]."""
        raise NotImplementedError

    def covering(self, cover: Cover) -> dict[str, Array]:
        """The result fields that hold every answer whose nonconformity is within the limits."""
        raise NotImplementedError
