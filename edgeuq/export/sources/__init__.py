"""Loading a trained model from any of the forms in which people keep one."""

from edgeuq.export.sources.load import load_source
from edgeuq.export.sources.source import Source

__all__ = ["Source", "load_source"]
