"""Numbers in a request."""

from typing import Any

import numpy as np

from edgeuq.errors import BadRowError
from edgeuq.modalities.tabular import Tabular
from edgeuq.modalities.tabular.scaling import NumberPreprocessor
from edgeuq.serve.asking import TensorLayout
from edgeuq.tables.table import show

_LONGEST_NUMBER = 100


class NumberRequests:
    takes_files = False

    def tensor(self, modality: Tabular) -> TensorLayout:
        row_shape = NumberPreprocessor(modality.settings, modality.inputs).row_shape
        return TensorLayout("values", "FP32", (-1, *row_shape))

    def value(self, row: Any, sample_rate: Any) -> Any:
        if isinstance(row, dict):
            return {name: _cell(cell) for name, cell in row.items()}
        if isinstance(numbers := _cell(row), str) and not isinstance(row, str):
            raise BadRowError(0, f"{numbers} is not an array of numbers. Correct it.")
        return numbers


def _cell(cell: Any) -> Any:
    """Never a long text: NumPy would make every cell of the request as wide as that."""
    if isinstance(cell, list | np.ndarray):
        try:
            return np.asarray(cell, np.float64)
        except (ValueError, TypeError, OverflowError):
            return show(cell)
    return show(cell) if isinstance(cell, str | bytes) and len(cell) > _LONGEST_NUMBER else cell


INPUT = NumberRequests()
