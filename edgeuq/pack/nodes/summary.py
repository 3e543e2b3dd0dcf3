"""The interface through which an output kind writes its fields into the graph."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from edgeuq.arrays import Array
from edgeuq.folders import module_for
from edgeuq.pack.nodes.lifted import Lifted
from edgeuq.pack.nodes.terms import Term
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.summary import Output


@dataclass(frozen=True)
class DrawNodes:
    samples: Term  # [batch, K, outputs]
    noise_free: Term  # [batch, 1, outputs]
    views: dict[str, Term]  # each [batch, width]


class SummaryNodes(ABC):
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

    @abstractmethod
    def covering(self, cover: Cover) -> dict[str, Term]: ...

    @staticmethod
    def unresolved(expected: Mapping[str, Array], cover: Cover) -> Array | bool:
        """Where `score`'s own `set`, among these fields, is a matter of rounding."""
        return False


def nodes_of(kind: str) -> type[SummaryNodes]:
    """A task's `pack.py` offers one for each of its output kinds, in `NODES`."""
    nodes: type[SummaryNodes] = module_for("pack", TASK_OF_KIND[kind]).NODES[kind]
    return nodes
