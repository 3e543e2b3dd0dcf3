"""Setting rows aside: a fixed random share, whatever the order of the file."""

import sys
from dataclasses import dataclass

from edgeuq.arrays import Array
from edgeuq.uncertainty.keyed import shuffled


@dataclass(frozen=True)
class HoldOut:
    name: str  # fixes the shuffle, so that different fits set different rows aside
    share: float
    fewest: int = 0
    most: int = sys.maxsize

    def split(self, count: int) -> tuple[Array, Array]:
        """The positions of the rows that stay, and of those that are held out."""
        order = shuffled(count, self.name)
        held = max(min(int(self.share * count), self.most), self.fewest)
        return order[held:], order[:held]
