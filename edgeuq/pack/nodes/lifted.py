"""Measures too small for float32, which would make the most confident rows tie at 0.

A row's measure is computed `exp(lift)` times too large. What is truly under `FLOOR` is then
reported as a number that is still under it, but that falls only with the log of the true one.
"""

import math
from typing import NamedTuple

from edgeuq.pack.nodes.terms import Term

FLOOR = 1e-30
LEAST_LOG = math.log(math.ulp(0))  # where float64, and so `score`, reaches 0


class Lifted(NamedTuple):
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
