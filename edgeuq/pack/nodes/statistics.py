"""The statistics of the raw input, as nodes. They mirror `modalities/statistics.py`."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from edgeuq.modalities.statistics import (
    LARGEST,
    ROUNDING,
    USUAL_TOKENS,
    InputStatistics,
    OwnValues,
    Reading,
    Repeats,
    Signals,
    TokenShares,
)
from edgeuq.pack.nodes.terms import Term


def statistics_term(statistics: InputStatistics, inputs: Mapping[str, Term]) -> Term:
    """[batch, width]."""
    terms = []
    for group in statistics.groups:
        given = inputs[group.input]
        match group:
            case Signals():
                terms += _signals(group, _values(group, given))
            case OwnValues():
                terms.append(_values(group, given).op("Flatten"))
            case Repeats():
                terms += _repeats(group, _values(group, given).op("Flatten"))
            case TokenShares():
                terms.append(_token_shares(group, given))
    return terms[0].op("Concat", *terms[1:], axis=1)


def _values(group: Reading, given: Term) -> Term:
    values = given.cast().at_least(-LARGEST).at_most(LARGEST)
    return values if group.unscaling is None else values * group.unscaling[0] + group.unscaling[1]


def _signals(group: Signals, values: Term) -> list[Term]:
    order = [0, *(1 + axis for axis in group.axes)]
    values = values.op("Reshape", [0, *group.shape]).op("Transpose", perm=order)
    first = values.part(2, 0, 1).part(3, 0, 1)
    moves = values - first
    mean = _mean(moves)
    offsets, bends = moves - mean, _steps(_steps(moves))
    variance = _mean(offsets * offsets) + group.floor
    spread = variance.log()
    rough = (_mean(bends * bends) + group.floor + variance * ROUNDING).log()
    return [each.op("Flatten") for each in (first + mean, spread, rough, rough - spread)]


def _mean(values: Term) -> Term:
    """Line by line, since one float32 sum over a whole picture would lose digits."""
    return values.mean(3).mean(2)


def _steps(values: Term) -> Term:
    return values.part(3, 1) - values.part(3, 0, -1)


def _repeats(group: Repeats, values: Term) -> list[Term]:
    later = values.part(1, group.width)
    earlier = (values.part(1, group.width - lag, -lag) for lag in range(1, group.width + 1))
    return [((each - later).op("Abs") <= group.tolerance).cast().mean(1) for each in earlier]


def _token_shares(group: TokenShares, ids: Term) -> Term:
    known = ids.cast(ir.DataType.INT64).op("Min", [len(group.kinds) - 1])
    kinds = ids.constant(group.kinds.astype(np.uint8)).op("Gather", known).cast()
    counts = kinds.sum(1).op("Flatten")
    return counts.part(1, 1) / (counts.part(1, 0, 1) + USUAL_TOKENS)
