"""Split conformal prediction and risk control: the limit on a score that gives a coverage."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, warn
from edgeuq.spelling import option
from edgeuq.uncertainty.evidence import Groups, among, effective_rows, highest_quantile
from edgeuq.uncertainty.ties import clear_above

UNCOVERABLE = 2.0  # the nonconformity of a class that the model lacks, beyond any of its own
SHARE_ROUNDING, NUMBER_ROUNDING = 1e-15, 1e-6  # of scores near 0 or 1, by what they are


@dataclass(frozen=True, eq=False)
class Cover:
    """What makes a row's set or interval, at one coverage."""

    limits: Array | float  # on the nonconformity: one, or one for each class
    rule: str = "lac"
    keep_top: bool = False
    widest: Array | None = None  # [targets]: a row with a wider interval is deferred


def rows_for_coverage(coverage: float) -> int:
    level = _as_written(coverage)
    return math.ceil(level / (1 - level))


def conformal_rank(rows: int, coverage: float, new_rows: float = 1) -> int:
    return math.ceil((rows + Fraction(new_rows)) * _as_written(coverage))


def _rows_in_one(scores: Array, coverage: float, groups: Groups) -> float:
    """How many rows are worth one independent row, in whether they are covered.

    The limit leaves room for the next row, and with groups for that many (Lee, Barber and Willett
    2023 take a whole group, which is as much as this can be).
    """
    if groups is None or not len(scores):
        return 1.0
    is_beyond = scores >= np.quantile(scores, coverage, method="lower")
    return len(scores) / effective_rows(is_beyond, groups)


def limit_or_infinity(
    scores: Array, coverage: float, groups: Groups, rounding: float = NUMBER_ROUNDING
) -> float:
    """The `ceil((n + 1) * coverage)`-th smallest of n scores; infinite if they are too few."""
    rank = conformal_rank(len(scores), coverage, _rows_in_one(scores, coverage, groups))
    return clear_above(np.sort(scores), rank - 1, rounding) if rank <= len(scores) else np.inf


def conformal_limit(
    scores: Array, coverage: float, groups: Groups = None, rounding: float = NUMBER_ROUNDING
) -> float:
    if (limit := limit_or_infinity(scores, coverage, groups, rounding)) == np.inf:
        raise _too_few(scores, coverage, groups, "calibration rows")
    return limit


def _too_few(
    scores: Array, coverage: float, groups: Groups, what: str, remedy: str = "ask for less"
) -> OptionError:
    needed, worth = (
        rows_for_coverage(coverage),
        len(scores) / _rows_in_one(scores, coverage, groups),
    )
    has, unit = f"there are {len(scores):,}", "rows"
    if groups is not None and worth < len(scores) - 1:
        count, unit = len(np.unique(groups)), "groups"
        has = (
            f"the {len(scores):,} in {count:,} groups are worth {int(worth):,}. It would take "
            f"about {math.ceil(count * needed / worth):,} such groups"
        )
    nearest = (
        f"The nearest that they support is {option('--coverage', highest_quantile(int(worth)))}. "
    )
    return OptionError(
        f"Coverage {coverage} needs {needed:,} {what}, and {has}. {nearest if worth else ''}"
        f"Calibrate on more {unit}, or {remedy}."
    )


def _as_written(level: float) -> Fraction:
    """In floating point, 100 * 0.55 exceeds 55, and would round up to the wrong rank."""
    return Fraction(str(level))


def class_limits(
    scores: Array,
    truth: Array,
    classes: int,
    coverage: float,
    groups: Groups = None,
    rounding: float = NUMBER_ROUNDING,
) -> Array:
    """A limit for each class, from its own rows. One with too few has none: it is in every set."""
    members = [np.flatnonzero(truth == label) for label in range(classes)]
    limits = np.array(
        [limit_or_infinity(scores[at], coverage, among(groups, at), rounding) for at in members]
    )
    if (scarce := np.count_nonzero(limits == np.inf)) == classes:
        most, without = max(members, key=len), f"without {option('--per-class')}"
        raise _too_few(scores[most], coverage, among(groups, most), "rows of a class", without)
    if scarce:
        warn(
            f"{scarce:,} of {classes:,} classes have under the {rows_for_coverage(coverage):,} "
            f"rows that coverage {coverage} needs, so they are in every set. Calibrate on more "
            "rows of them."
        )
    return limits


def recall_limit(
    nonconformity: Array, is_label: Array, coverage: float, groups: Groups = None
) -> float:
    """The least limit at which `(n * mean loss + 1) / (n + 1) <= 1 - coverage`.

    A row's loss is the share of its true labels beyond the limit. Only rows with a label count:
    the others lose nothing at any limit, so on sparse data they would allow empty sets.
    """
    counts = is_label.sum(axis=1)
    worst = np.where(is_label, nonconformity, -np.inf).max(axis=1)[counts > 0]
    groups = among(groups, counts > 0)
    new_rows = _rows_in_one(worst, coverage, groups)
    if conformal_rank(len(worst), coverage, new_rows) > len(worst):
        raise _too_few(worst, coverage, groups, "calibration rows that have a label")
    scores, shares = nonconformity[is_label], 1 / counts.repeat(counts)
    order = np.argsort(scores)
    allowed = (1 - coverage) * (len(worst) + new_rows) - new_rows + 1e-9  # for the sum's rounding
    left_out = int(np.searchsorted(shares[order[::-1]].cumsum(), allowed, side="right"))
    return clear_above(scores[order], max(len(scores) - 1 - left_out, 0), NUMBER_ROUNDING)
