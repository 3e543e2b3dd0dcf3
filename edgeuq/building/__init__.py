"""One call from a model to the fastest bundle that keeps a promise."""

from edgeuq.building.pipeline import build
from edgeuq.building.results import BuildResult, BuiltVariant

__all__ = ["BuildResult", "BuiltVariant", "build"]
