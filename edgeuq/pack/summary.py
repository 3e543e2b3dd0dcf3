"""The interface through which an output kind writes its fields into the graph."""

from dataclasses import dataclass
from typing import ClassVar

from edgeuq.arrays import Array
from edgeuq.bundle import Output
from edgeuq.pack.lifted import Lifted
from edgeuq.pack.terms import Term
from edgeuq.uncertainty.conformal import Cover


@dataclass(frozen=True)
class DrawNodes:
    samples: Term  # [batch, K, outputs]
    noise_free: Term  # [batch, 1, outputs]
    views: dict[str, Term]  # each [batch, width]


class SummaryNodes:
    """As `uncertainty.summary.Summary`: each field is an attribute of the same name."""

    lifted_measures: ClassVar[tuple[str, ...]] = ()

    def __init__(self, draws: DrawNodes, output: Output, calibrator: Array | None) -> None:
        self.draws = draws
        self.output = output
        self.width = output.width
        self.calibrator = calibrator

    def field(self, name: str) -> Term:
        found: Term | Lifted = getattr(self, name)
        return found.reported() if isinstance(found, Lifted) else found

    def log_of(self, measure: str) -> Term:
        found: Term | Lifted = getattr(self, measure)
        return found.log()

    def covering(self, cover: Cover) -> dict[str, Term]:
        raise NotImplementedError
