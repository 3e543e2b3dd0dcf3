"""From a trained model to a bundle. Needs the `export` extra."""

from edgeuq.export.building.selection import SamplingChoice
from edgeuq.export.pipeline import ExportResult, export

__all__ = ["ExportResult", "SamplingChoice", "export"]
