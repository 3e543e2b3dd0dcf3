"""Loading a trained model from any of the forms in which people keep one."""

from edgeuq.export.sources.loader import load_source
from edgeuq.export.sources.source import Model, Source

__all__ = ["Model", "Source", "load_source"]
