"""Clips in a request: a file's bytes, or samples with their rate. A string is never a path here."""

from contextlib import suppress
from typing import Any

import numpy as np

from edgeuq.errors import BadRowError, OptionError
from edgeuq.modalities.audio import Audio
from edgeuq.modalities.files import FileContent
from edgeuq.serve.asking import TensorLayout

_SEND = "Send a clip's bytes as the body, or a list of samples from -1 to 1 for each clip"


class ClipRequests:
    takes_files = True

    def tensor(self, modality: Audio) -> TensorLayout:
        return TensorLayout("values", "FP32", (-1, -1))

    def value(self, row: Any, sample_rate: Any) -> FileContent | dict[str, Any]:
        if isinstance(row, bytes):
            return FileContent(row)
        if isinstance(row, dict):
            row, sample_rate = row.get("array"), row.get("sampling_rate", sample_rate)
        if isinstance(row, list):
            with suppress(ValueError, TypeError, OverflowError), np.errstate(over="ignore"):
                row = np.array(row, np.float32)
        if not isinstance(row, np.ndarray) or row.dtype.kind not in "fiu":
            raise BadRowError(0, f"this is not a clip, and no path or URL is read. {_SEND}.")
        if sample_rate is None:
            raise OptionError(
                'Samples do not say how fast they were recorded. Add "sample_rate", in Hz: '
                'beside "inputs" for /predict, and under "parameters" for /v2.'
            )
        return {"array": row, "sampling_rate": sample_rate}


INPUT = ClipRequests()
