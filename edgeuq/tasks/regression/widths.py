"""Deferring the rows whose intervals are too wide, so that the coverage holds among the others.

A row is accepted by the model's own spread, which no label decides. The conformal limit is that
of the calibration rows that would be accepted.
"""

from collections.abc import Sequence

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, warn
from edgeuq.spelling import option
from edgeuq.tables.table import show, show_all
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import (
    Cover,
    conformal_limit,
    limit_or_infinity,
    rows_for_coverage,
)
from edgeuq.uncertainty.evidence import Groups, among, rounded_up
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.ties import clear_above

_CUTS = 100
# Times the rows that the coverage needs. Among fewer, a cut would often pass by luck.
_FEWEST_ACCEPTED = 5
_ALIKE, _SHORT_OF_NEXT = 1.001, 0.999


def cover_within_width(fit: Calibration, options: ScoreOptions, targets: Sequence[str]) -> Cover:
    assert options.coverage is not None
    widest = _by_target(options, targets)
    if fit.spans is None:
        raise OptionError(
            f"The stored calibration lacks what {option('--max-width')} needs. Calibrate again."
        )
    kept = fit.decided()
    if options.max_novelty is not None and "novelty" in fit.measures:
        kept = kept & (fit.measures["novelty"] <= options.max_novelty)
    sizes = (fit.spans[kept] / widest).max(axis=1)
    scores, groups = fit.nonconformity[kept], among(fit.groups, kept)
    conformal_limit(scores, options.coverage, groups)  # which refuses too few rows
    cuts = _cuts(sizes, scores, options.coverage, groups)
    is_constant = sizes.max() <= _ALIKE * sizes.min()
    for cut, limit, next_size in cuts:
        if cut * limit <= 1:
            if is_constant:
                warn(f"{option('--max-width')} defers no row. {_remedy_for_one_width(targets)}")
            # No row beyond the cut may be narrow enough, or it would be deferred for nothing.
            return Cover(max(limit, 1 / max(cut, _SHORT_OF_NEXT * next_size)), widest=widest)
    least = min(cut * limit for cut, limit, _ in cuts)
    nearest = ", ".join(f"{rounded_up(least * each):g}" for each in widest[np.isfinite(widest)])
    remedy = (
        _remedy_for_one_width(targets) if is_constant else "Ask for that, or for less coverage."
    )
    raise OptionError(
        f"With {option('--coverage', options.coverage)}, {option('--max-width')} would defer all "
        f"rows, or nearly. The narrowest that the calibration supports is {nearest}. {remedy}"
    )


def _cuts(
    sizes: Array, scores: Array, coverage: float, groups: Groups
) -> list[tuple[float, float, float]]:
    """From the loosest: a cut, the limit of the rows within it, and the least size beyond it."""
    ascending = np.sort(sizes)
    fewest = min(_FEWEST_ACCEPTED * rows_for_coverage(coverage), len(sizes))
    places = np.linspace(fewest - 1, len(sizes) - 1, _CUTS).astype(int).tolist()
    cuts = []
    for cut in sorted({_past_ties(ascending, at) for at in places}, reverse=True):
        within = sizes <= cut
        limit = limit_or_infinity(scores[within], coverage, among(groups, within))
        cuts.append((cut, limit, float(sizes[~within].min(initial=np.inf))))
    return cuts


def _past_ties(ascending: Array, at: int) -> float:
    """As `clear_above`, which takes numbers near 1 for shares."""
    scale = 4 * ascending[-1]
    last = ascending[ascending <= scale * clear_above(ascending / scale, at)][-1]
    return float(last * (1 + 1e-4))


def _remedy_for_one_width(targets: Sequence[str]) -> str:
    several = "export several models as an ensemble"
    remedy = (
        f"For several targets, use {option('--method', 'mc')}, or {several}."
        if targets
        else f"Run `edgeuq fit gaussian TRAIN`, calibrate, and use that method."
        f" Trees have no layer to fit that on, so for those {several}."
    )
    return f"This method gives every row the same width, which must vary. {remedy}"


def _by_target(options: ScoreOptions, targets: Sequence[str]) -> Array:
    """Infinite for a target without a limit."""
    if not isinstance(limits := options.max_width, tuple):
        return np.full(len(targets) or 1, limits, np.float64)
    for name in (name for name, _ in limits if name not in targets):
        remedy = f"Write one of {show_all(targets)}" if targets else "Give the width alone"
        raise OptionError(
            f"{option('--max-width')} names {show(name)}, which is no target. {remedy}."
        )
    return np.array([dict(limits).get(name, np.inf) for name in targets], np.float64)
