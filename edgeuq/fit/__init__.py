"""Parts that are fitted to a bundle's features. Importing this package does not import torch."""

from edgeuq.fit.exits.pipeline import FittedExits, fit_exits
from edgeuq.fit.heads.pipeline import FittedHead, fit_head
from edgeuq.fit.novelty import FittedNovelty, fit_novelty

__all__ = ["FittedExits", "FittedHead", "FittedNovelty", "fit_exits", "fit_head", "fit_novelty"]
