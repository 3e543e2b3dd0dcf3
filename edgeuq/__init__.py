"""Calibrated uncertainty from a trained model, on ONNX Runtime, without PyTorch."""

import importlib
from typing import TYPE_CHECKING

from edgeuq.errors import (
    BundleError,
    DeviceError,
    EdgeuqError,
    EdgeuqWarning,
    OptionError,
    RowError,
)
from edgeuq.version import VERSION as __version__

if TYPE_CHECKING:
    from edgeuq.building import build
    from edgeuq.runtime.devices.status import devices
    from edgeuq.runtime.encoded import EncodedRows
    from edgeuq.runtime.live import Stream
    from edgeuq.runtime.predictor import Predictor, load
    from edgeuq.tables import ReadOptions
    from edgeuq.uncertainty.scores import Scores

__all__ = [
    "BundleError",
    "DeviceError",
    "EdgeuqError",
    "EdgeuqWarning",
    "EncodedRows",
    "OptionError",
    "Predictor",
    "ReadOptions",
    "RowError",
    "Scores",
    "Stream",
    "__version__",
    "build",
    "devices",
    "load",
]

# Imported on first use, so that `edgeuq --help` loads neither NumPy nor ONNX Runtime.
_HOMES = {
    "EncodedRows": "edgeuq.runtime.encoded",
    "Predictor": "edgeuq.runtime.predictor",
    "ReadOptions": "edgeuq.tables",
    "Scores": "edgeuq.uncertainty.scores",
    "Stream": "edgeuq.runtime.live",
    "build": "edgeuq.building",
    "devices": "edgeuq.runtime.devices.status",
    "load": "edgeuq.runtime.predictor",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'edgeuq' has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)
