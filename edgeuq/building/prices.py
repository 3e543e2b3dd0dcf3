"""What a variant would cost in deferred rows, with the original's answers standing for the truth.

No label is read, so the labelled rows remain a fair test of whichever variant is chosen. A model is
too sure of itself, so these figures compare variants with each other and promise nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.runtime.thresholds import miss_limits_by_index
from edgeuq.tasks import per_task
from edgeuq.uncertainty.evidence import rate_to_pass
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.scores import Scores

_USUAL_ERROR = 0.05  # by which variants are compared, where only novelty is limited
_USUAL_NOISE = 0.1  # of the predictions' spread, where no training row shows the model's error


class Yardstick(NamedTuple):
    original: Scores  # raw
    options: ScoreOptions
    labelled_rows: int  # which will test the limits, and so say how far under them a rate must lie
    noise: Array | None = None  # for each target, the original's RMSE on its training rows


def _of_classes(scores: Scores, yardstick: Yardstick) -> float:
    truth = yardstick.original.probabilities
    is_given = scores.prediction[:, None] == np.array(scores.labels)
    return _of_labels(scores, is_given, 1 - (truth * is_given).sum(axis=1), yardstick)


def _of_lists(scores: Scores, yardstick: Yardstick) -> float:
    truth, is_given = yardstick.original.probabilities, scores.prediction
    wrong = 1 - np.where(is_given, truth, 1 - truth).prod(axis=1)
    return _of_labels(scores, is_given, wrong, yardstick)


def _of_labels(scores: Scores, is_given: Array, wrong: Array, yardstick: Yardstick) -> float:
    """`wrong` is each row's chance of being so."""
    options, truth, own = yardstick.options, yardstick.original.probabilities, scores.probabilities
    if options.coverage and not (options.max_error or options.max_miss):
        held = truth.ravel()[np.argsort(-own, axis=None)].cumsum()
        return math.log((held.searchsorted(options.coverage * held[-1]) + 1) / len(own))
    kept, labelled_per_row = np.ones(len(own), bool), yardstick.labelled_rows / len(own)
    for label, limit in miss_limits_by_index(options, scores.labels).items():
        rows = np.flatnonzero(~is_given[:, label])
        rows = rows[own[rows, label].argsort()]
        count = truth[:, label].sum()
        most_missed = count * rate_to_pass(limit, labelled_per_row * count)
        kept[rows[truth[rows, label].cumsum() > most_missed]] = False
    if options.max_error is None and options.max_miss:
        return float(1 - kept.mean())
    errors = wrong[kept][scores.uncertainty[kept].argsort()].cumsum()
    counts = np.arange(1, len(errors) + 1)
    allowed = counts * rate_to_pass(options.max_error or _USUAL_ERROR, labelled_per_row * counts)
    accepted = counts[errors <= allowed].max(initial=0)
    # Where neither would accept a row, the one that errs less is better.
    return float(1 - accepted / len(own) + (wrong.mean() if not accepted else 0))


def _of_numbers(scores: Scores, yardstick: Yardstick) -> float:
    """Its distance from the original adds to the error, and so widens the intervals."""
    truth = yardstick.original.prediction
    noise = _USUAL_NOISE * truth.std(axis=0) if yardstick.noise is None else yardstick.noise
    added = np.square(scores.prediction - truth).mean(axis=0) / np.maximum(noise**2, 1e-300)
    return float(np.log1p(added).max() / 2)


# From a variant's raw scores on the original's rows to its price, as an `Offer` has it.
PRICES = per_task(classification=_of_classes, multi_label=_of_lists, regression=_of_numbers)
