"""Telling a table's bad rows and unknown categories, as nodes. Both are [batch, 1, 1]."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from edgeuq.modalities.tabular import NumberSettings
from edgeuq.pack.terms import Term


def nan_for_bad_values(inputs: Sequence[Term], settings: NumberSettings) -> Term:
    """0 for the other rows. Trees answer for an infinity, and for a gap that they never saw."""
    sums = []
    for values, columns, _ in _flat(inputs):
        values = values.cast()
        if (takes_gaps := np.isin(columns, settings.gaps)).any():
            values = values.op("IsNaN").op("And", takes_gaps).choose(0.0, values)
        sums.append((values * 0.0).sum(1))
    return functools.reduce(operator.add, sums).op("Unsqueeze", [1])


def has_unseen_category(inputs: Sequence[Term], settings: NumberSettings) -> Term | None:
    """Any number that is no category's code stands for an unknown one."""
    found = []
    for values, columns, is_whole in _flat(inputs):
        for each in (each for each in settings.categories if each.column in columns):
            cell = values.part(1, at := columns.index(each.column), at + 1)
            if is_whole:  # which float32 would round
                is_known = cell.op("Equal", list(map(int, each.codes)))
            else:
                is_known = cell.cast().op("Equal", np.array(each.codes)) | cell.cast().op("IsNaN")
            found.append(is_known.cast().max(1) < 0.5)
    return functools.reduce(operator.or_, found).op("Unsqueeze", [1]) if found else None


def _flat(inputs: Sequence[Term]) -> Iterator[tuple[Term, range, bool]]:
    """Each as [batch, columns], with their positions, and whether they are of int64."""
    start = 0
    for each in inputs:
        assert each.value.shape is not None
        width = math.prod(size for size in each.value.shape[1:] if isinstance(size, int))
        columns = range(start, start := start + width)
        yield each.op("Reshape", [-1, width]), columns, each.value.dtype == ir.DataType.INT64
