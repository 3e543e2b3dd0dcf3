"""From a trained model to a bundle. Needs the `export` extra."""

from edgeuq.export.pipeline import ExportResult, export
from edgeuq.export.site_selection import SamplingChoice

__all__ = ["ExportResult", "SamplingChoice", "export"]
