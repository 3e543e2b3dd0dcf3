"""Novelty and the raw input's statistics, as nodes.

They mirror `uncertainty/novelty.py` and `modalities/statistics.py`.
"""

import functools
import operator
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.modalities.statistics import (
    ROUNDING,
    USUAL_TOKENS,
    InputStatistics,
    OwnValues,
    Reading,
    Repeats,
    Signals,
    TokenShares,
)
from edgeuq.pack.tasks.summary import LEAST_LOG, SummaryNodes
from edgeuq.pack.terms import Term
from edgeuq.uncertainty.exits import NOVELTY_AT_EXIT, ExitNovelty
from edgeuq.uncertainty.mixes import GAP, GAPS_BELOW, LARGEST, Mixes
from edgeuq.uncertainty.novelty import FARTHEST, INPUT, Clusters, Novelty


def novelty_fields(
    fit: Novelty,
    method: str,
    raw: SummaryNodes,
    measures: tuple[str, ...],
    share: float,
    is_unseen: Term | None = None,
) -> dict[str, Term]:
    """`raw` has no calibrator, and the first of `measures` is the method's default."""
    novelty = novelty_rank(fit, raw.draws.views)
    novelty = novelty if is_unseen is None else is_unseen.choose(1.0, novelty)
    if method not in fit.measure_ranks:
        return {"novelty": novelty}
    doubt = rank_of_log(raw.log_of(measures[0]), fit.measure_ranks[method])
    return {"novelty": novelty, "hybrid": doubt * (1.0 - share) + novelty * float(share)}


def novelty_rank(fit: Novelty, views: Mapping[str, Term]) -> Term:
    """[batch, 1, 1]."""
    if isinstance(fit, ExitNovelty):
        return rank_of_log(views[NOVELTY_AT_EXIT].log(), fit.ranks)
    given = views
    if fit.mixes and fit.ranges:
        filled = (views[INPUT] < GAPS_BELOW).choose(fit.ranges.medians, views[INPUT])
        views = {**views, INPUT: filled}
    distances = (
        _log_distance(views[name], clusters) / float(spread)
        for (name, clusters), spread in zip(fit.views.items(), fit.spreads, strict=True)
    )
    combined = functools.reduce(operator.add, distances)
    combined = (combined < FARTHEST).choose(combined, FARTHEST)  # NaN too, which Min might drop
    if ranges := fit.ranges:
        above = views[INPUT] - ranges.medians
        steps = (above * -ranges.slopes[0]).at_least(above * ranges.slopes[1])
        combined = combined.at_least(steps.max(1) + ranges.offset)
    if fit.mixes:
        combined = combined.at_least(_distance_of_mixes(given[INPUT], fit.mixes))
    return rank_of_log(combined.op("Unsqueeze", [1]).log(), fit.ranks)


def _distance_of_mixes(statistics: Term, mixes: Mixes) -> Term:
    bins = (statistics.op("Unsqueeze", [2]) > mixes.edges).cast().sum(2).op("Flatten")
    first, second, strides, starts = mixes.pairs.tolist()
    bins = bins.cast(ir.DataType.INT64)
    cells = bins.op("Gather", first, axis=1).op("Mul", strides) + bins.op("Gather", second, axis=1)
    return bins.constant(mixes.distances).op("Gather", cells.op("Add", starts)).max(1)


def _log_distance(features: Term, clusters: Clusters) -> Term:
    white = (features - clusters.mean).op("MatMul", clusters.whitening.T)
    centres = white.constant(clusters.centres)
    half_squares = np.vecdot(clusters.centres, clusters.centres) / 2
    closeness = white.op("Gemm", centres, -half_squares, transB=1)
    offset = white - centres.op("Gather", closeness.op("ArgMax", axis=1, keepdims=0))
    return (offset * offset).sum(1).log1p()


def rank_of_log(log: Term, table: Array) -> Term:
    """`ranks.rank`, from a value's log, since the table's values may be too small for float32."""
    knots = np.log(np.maximum(table[0], np.exp(LEAST_LOG))).astype(np.float32)
    knots, first = np.unique(knots, return_index=True)
    shares = table[1][first]
    if len(knots) == 1:
        return log.at_least(0.0).at_most(0.0) + float(shares[0])
    log = log.at_least(knots[:1]).at_most(knots[-1:])
    piece = (log > knots[1:]).cast().sum(2).cast(ir.DataType.INT64)
    # Linear in the value itself, which is taken as a share of the value that ends its piece.
    slopes = np.diff(shares) / -np.expm1(-np.diff(knots.astype(np.float64)))
    end, end_share, slope = (
        log.constant(column).op("Gather", piece) for column in (knots[1:], shares[1:], slopes)
    )
    half_step = ((log - end) * 0.5).op("Tanh")  # 2 t / (1 - t) is exp(x) - 1, without cancellation
    inside = end_share + slope * (half_step * 2.0 / (1.0 - half_step))
    return (log > knots[:1]).choose(inside, float(shares[0]))


def statistics_term(statistics: InputStatistics, inputs: Mapping[str, Term]) -> Term:
    """[batch, width]."""
    terms = []
    for group in statistics.groups:
        given = inputs[group.input]
        match group:
            case Signals():
                terms += _signals(group, _values(group, given))
            case OwnValues():
                values = _values(group, given)
                if statistics.is_mixed:
                    values = given.cast().op("IsNaN").choose(GAP, values)
                terms.append(values.op("Flatten"))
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
