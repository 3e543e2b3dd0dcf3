"""Split conformal prediction and risk control: the limit on a score that gives a coverage."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, warn
from edgeuq.spelling import option
from edgeuq.uncertainty.evidence import file_rows, highest_quantile


@dataclass(frozen=True, eq=False)
class Cover:
    """What makes a row's set or interval, at one coverage."""

    limits: Array | float  # on the nonconformity: one, or one for each class
    rule: str = "lac"
    keep_top: bool = False


def rows_for_coverage(coverage: float) -> int:
    level = _as_written(coverage)
    return math.ceil(level / (1 - level))


def conformal_rank(rows: int, coverage: float) -> int:
    return math.ceil((rows + 1) * _as_written(coverage))


def conformal_limit(scores: Array, coverage: float) -> float:
    """The `ceil((n + 1) * coverage)`-th smallest of n scores."""
    rank = conformal_rank(len(scores), coverage)
    if rank > len(scores):
        raise OptionError(
            f"Coverage {coverage} needs {rows_for_coverage(coverage):,} calibration rows that set "
            f"thresholds, and there are {len(scores):,}. {nearest_coverage(len(scores))}It would "
            f"take {file_rows(rows_for_coverage(coverage)):,} rows in the file. Calibrate on more "
            "rows, or ask for less."
        )
    return float(np.partition(scores, rank - 1)[rank - 1])


def nearest_coverage(rows: int) -> str:
    """For a refusal: a sentence and a space, or nothing."""
    nearest = option("--coverage", highest_quantile(rows))
    return f"The nearest that they support is {nearest}. " if rows else ""


def _as_written(level: float) -> Fraction:
    """In floating point, 100 * 0.55 exceeds 55, and would round up to the wrong rank."""
    return Fraction(str(level))


def class_limits(scores: Array, truth: Array, classes: int, coverage: float) -> Array:
    """A limit for each class, from its own rows. One with too few has none: it is in every set."""
    needed = rows_for_coverage(coverage)
    counts = np.bincount(truth, minlength=classes)
    if counts.max() < needed:
        raise OptionError(
            f"Coverage {coverage} per class needs {needed:,} rows of a class that set thresholds, "
            f"and the most is {counts.max():,}. {nearest_coverage(int(counts.max()))}It would take "
            f"about {2 * needed:,} of each class in the file. Calibrate on more rows, or without "
            f"{option('--per-class')}."
        )
    limits = np.full(classes, np.inf)
    for label in np.flatnonzero(counts >= needed):
        limits[label] = conformal_limit(scores[truth == label], coverage)
    if scarce := np.count_nonzero(counts < needed):
        warn(
            f"{scarce:,} of {classes:,} classes have under the {needed:,} rows that coverage "
            f"{coverage} needs, so they are in every set. Calibrate on more rows of them."
        )
    return limits


def recall_limit(nonconformity: Array, is_label: Array, coverage: float) -> float:
    """The least limit at which `(n * mean loss + 1) / (n + 1) <= 1 - coverage`.

    A row's loss is the share of its true labels beyond the limit. Only rows with a label count:
    the others lose nothing at any limit, so on sparse data they would allow empty sets.
    """
    counts = is_label.sum(axis=1)
    rows = np.count_nonzero(counts)
    if rows < (needed := rows_for_coverage(coverage)):
        raise OptionError(
            f"Coverage {coverage} needs {needed:,} calibration rows that set thresholds and have "
            f"a label, and there are {rows:,}. {nearest_coverage(int(rows))}It would take about "
            f"{2 * needed:,} such rows in the file. Calibrate on more rows, or ask for less."
        )
    scores, shares = nonconformity[is_label], 1 / counts.repeat(counts)
    worst_first = np.argsort(-scores)
    allowed = (1 - coverage) * (rows + 1) - 1 + 1e-9  # the slack is for the sum's rounding
    left_out = int(np.searchsorted(shares[worst_first].cumsum(), allowed, side="right"))
    return float(scores[worst_first[min(left_out, len(scores) - 1)]])
