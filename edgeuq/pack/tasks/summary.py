"""The interface through which an output kind writes its fields into the graph."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from edgeuq.arrays import Array
from edgeuq.pack.terms import Term
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.summary import Output

FLOOR = 1e-30
LEAST_LOG = math.log(math.ulp(0))  # where float64, and so `score`, reaches 0


class Lifted(NamedTuple):
    """A measure too small for float32, which would make the most confident rows tie at 0.

    It is computed `exp(lift)` times too large. What is truly under `FLOOR` is then reported as a
    number that is still under it, but that falls only with the log of the true one.
    """

    scaled: Term
    lift: Term

    def log(self) -> Term:
        return self.scaled.log() - self.lift

    def reported(self) -> Term:
        true = self.scaled * (-self.lift).exp()
        squeezed = FLOOR / (1.0 - (self.log() - math.log(FLOOR)).at_most(0.0))
        return ((true < FLOOR) & (self.scaled > 0.0)).choose(squeezed, true)


def as_reported(true: float) -> float:
    """What `Lifted.reported` gives for a true value, such as a threshold."""
    if true >= FLOOR:
        return true
    return FLOOR / (1 + math.log(FLOOR) - (math.log(true) if true > 0 else LEAST_LOG))


@dataclass(frozen=True)
class DrawNodes:
    samples: Term  # [batch, K, outputs]
    noise_free: Term  # [batch, 1, outputs]
    views: dict[str, Term]  # each [batch, width]; those of early exit are [batch, 1, 1]
    unscaled: "DrawNodes | None" = None


class SummaryNodes(ABC):
    """As `uncertainty.summary.Summary`: each field is an attribute of the same name."""

    lifted_measures: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        draws: DrawNodes,
        output: Output,
        calibrator: Array | None,
        raw_information: bool = False,
        keeps_prediction: bool = False,
    ) -> None:
        self.draws = draws
        self.output = output
        self.width = output.width
        self.calibrator = calibrator
        self.raw_information = raw_information
        self.keeps_prediction = keeps_prediction and calibrator is not None

    @cached_property
    def uncalibrated(self) -> "SummaryNodes":
        draws = self.draws.unscaled or self.draws
        is_raw = self.calibrator is None and draws is self.draws
        return self if is_raw else type(self)(draws, self.output, None)

    @property
    def passed_over(self) -> Term:
        raise NotImplementedError

    @property
    def spans(self) -> Term:
        raise NotImplementedError

    def field(self, name: str) -> Term:
        is_raw = self.raw_information and name == "mutual_information"
        found: Term | Lifted = getattr(self.uncalibrated if is_raw else self, name)
        return found.reported() if isinstance(found, Lifted) else found

    def log_of(self, measure: str) -> Term:
        found: Term | Lifted = getattr(self, measure)
        return found.log()

    @abstractmethod
    def covering(self, cover: Cover) -> dict[str, Term]: ...

    @staticmethod
    def unresolved(expected: Mapping[str, Array], cover: Cover) -> Array | bool:
        """Where `score`'s own `set`, among these fields, is a matter of rounding."""
        return False
