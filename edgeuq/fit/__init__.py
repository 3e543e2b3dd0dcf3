"""Parts that are fitted to a bundle's features. Importing this package does not import torch."""

from edgeuq.fit.novelty import FittedNovelty, fit_novelty

__all__ = ["FittedNovelty", "fit_novelty"]
