"""What a new calibration can no longer promise, of all that the one it replaces could."""

from collections.abc import Iterator

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.spelling import option
from edgeuq.tables.table import show_some
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.deferral import ErrorTests
from edgeuq.uncertainty.support import highest_quantile, least_rate


def lost_promises(
    earlier: Calibration, later: Calibration, manifest: Manifest, novelty_file: str
) -> Iterator[str]:
    """As clauses. `novelty_file` is the bundle's present fit."""
    if earlier.per_class and not later.per_class:
        yield f"coverage no longer holds for each class, without {option('--per-class')}"
    if earlier.sets == "aps" != later.sets:
        yield f"a set can now be empty, without {option('--sets', 'aps')}"
    if earlier.biased and not later.biased:
        yield f"the biases are gone, without {option('--calibrator', 'bias')}"
    counts = [_label_counts(fit, len(manifest.labels)) for fit in (earlier, later)]
    rows = [np.count_nonzero((_listed(fit) >= 0).any(axis=1)) for fit in (earlier, later)]
    per_class = earlier.per_class and later.per_class
    before, now = (highest_quantile(int(n)) for n in (map(min, counts) if per_class else rows))
    if now < before:
        scope = " for every class" if per_class else ""
        yield f"{option('--coverage')} now reaches {now}{scope}, where it reached {before}"
    if not manifest.task.why_not_defer:
        yield from _of_errors(earlier, later, novelty_file)
        yield from _of_misses(counts[0], counts[1], manifest.labels)


def _of_errors(earlier: Calibration, later: Calibration, novelty_file: str) -> Iterator[str]:
    if novelty_file and earlier.novelty_file == novelty_file != later.novelty_file:
        yield (
            f"{option('--max-error')} no longer goes with {option('--max-novelty')}, novelty or "
            "hybrid"
        )
    for measure in [name for name in later.measures if name in earlier.measures][:1]:  # the default
        before, now = (ErrorTests(*fit.ranked(measure)).least_error() for fit in (earlier, later))
        if (now or 1) > (before or 1):
            yield f"{option('--max-error')} {_fall(before, now)}"


def _of_misses(earlier: Array, later: Array, labels: tuple[str, ...]) -> Iterator[str]:
    limits = {
        label: (least_rate(int(before)), least_rate(int(now)))
        for label, before, now in zip(labels, earlier, later, strict=True)
    }
    ratios = {label: (now or 1) / (before or 1) for label, (before, now) in limits.items()}
    weaker = sorted((label for label in labels if ratios[label] > 1), key=lambda x: -ratios[x])
    if weaker:
        others = f", and is weaker for {show_some(weaker[1:], 3)} too" if weaker[1:] else ""
        yield f"{option('--max-miss')} for {weaker[0]} {_fall(*limits[weaker[0]])}{others}"


def _fall(before: float | None, now: float | None) -> str:
    reach = "is now refused" if now is None else f"now goes down to {now}"
    return f"{reach}, where it went down to {before}"


def _listed(fit: Calibration) -> Array:
    return fit.truth if fit.truth.ndim > 1 else fit.truth[:, None]


def _label_counts(fit: Calibration, labels: int) -> Array:
    return np.bincount(fit.truth[fit.truth >= 0], minlength=labels)
