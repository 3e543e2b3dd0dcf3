"""Parts that are fitted to a bundle's features. Importing this package does not import torch."""

from edgeuq.fit.heads import FittedHead, fit_head
from edgeuq.fit.novelty import FittedNovelty, fit_novelty

__all__ = ["FittedHead", "FittedNovelty", "fit_head", "fit_novelty"]
