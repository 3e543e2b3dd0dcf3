"""Conformal risk control (Angelopoulos et al. 2022): sets that hold a share of the true labels."""

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.uncertainty.conformal import nearest_coverage, rows_for_coverage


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
