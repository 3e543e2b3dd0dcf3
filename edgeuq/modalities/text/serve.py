"""Texts in a request."""

from typing import Any

import numpy as np

from edgeuq.errors import BadRowError
from edgeuq.modalities.text import Text
from edgeuq.serve.asking import TensorLayout


class TextRequests:
    takes_files = False

    def tensor(self, modality: Text) -> TensorLayout:
        return TensorLayout("text", "BYTES", (-1, -1) if modality.settings.pairs else (-1,))

    def value(self, row: Any, sample_rate: Any) -> Any:
        return [_decoded(text) for text in row] if isinstance(row, np.ndarray) else _decoded(row)


def _decoded(text: Any) -> Any:
    try:
        return text.decode() if isinstance(text, bytes) else text
    except UnicodeDecodeError:
        raise BadRowError(0, "the text is not UTF-8. Encode it so.") from None


INPUT = TextRequests()
