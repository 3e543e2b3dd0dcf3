"""What a new calibration would lose, against the one that it replaces."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Manifest
from edgeuq.calibration.method import MIN_ROWS_TO_TUNE
from edgeuq.errors import BundleError, OptionError, warn
from edgeuq.runtime import fitted_parts
from edgeuq.spelling import option
from edgeuq.tables.table import show_some
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.evidence import highest_quantile, least_rate
from edgeuq.uncertainty.samplers import Sampling

Calibrations = Mapping[Sampling, Calibration]


def replaced_by(bundle: Bundle, new: Calibrations) -> Calibrations:
    earlier = {}
    for sampling in new:
        with suppress(BundleError):  # a damaged one promised nothing
            if fit := fitted_parts.read_calibration(bundle, sampling):
                earlier[sampling] = fit
    return earlier


def refuse_slip(bundle: Bundle, earlier: Calibrations, new: Calibrations) -> None:
    for sampling, fit in earlier.items():
        if (fault := _slip(new[sampling])) and not _slip(fit):
            raise OptionError(
                f"Nothing was stored, since {fault}, and {bundle.name} has a working calibration "
                f"of {len(fit.mistakes):,} rows. Check the file and its labels, or replace that "
                f"with {option('--force')}."
            )


def _slip(fit: Calibration) -> str | None:
    if len(fit.mistakes) < MIN_ROWS_TO_TUNE:
        return f"these are only {len(fit.mistakes)} rows"
    return "the model does little better than chance on these rows" if fit.near_chance else None


def warn_of_lost_promises(bundle: Bundle, earlier: Calibrations, new: Calibrations) -> None:
    names_by_loss: dict[str, list[str]] = {}
    for sampling, fit in earlier.items():
        if lost := "; ".join(_lost_promises(fit, new[sampling], bundle.manifest)):
            names_by_loss.setdefault(lost, []).append(sampling.method)
    for lost, names in names_by_loss.items():
        warn(
            f"For {', '.join(dict.fromkeys(names))}, this calibration is weaker than the one "
            f"that it replaces: {lost}."
        )


def _lost_promises(earlier: Calibration, later: Calibration, manifest: Manifest) -> Iterator[str]:
    """As clauses."""
    if earlier.per_class and not later.per_class:
        yield f"coverage no longer holds for each class, without {option('--per-class')}"
    if earlier.sets == "aps" != later.sets:
        yield f"a set can now be empty, without {option('--sets', 'aps')}"
    if earlier.biased and not earlier.keeps_prediction and later.keeps_prediction:
        yield f"biases no longer move predictions, without {option('--calibrator', 'bias')}"
    counts = [_label_counts(fit, len(manifest.labels)) for fit in (earlier, later)]
    rows = [np.count_nonzero((_listed(fit) >= 0).any(axis=1)) for fit in (earlier, later)]
    per_class = earlier.per_class and later.per_class
    before, now = (highest_quantile(int(n)) for n in (map(min, counts) if per_class else rows))
    if now < before:
        scope = " for every class" if per_class else ""
        yield f"{option('--coverage')} now reaches {now}{scope}, where it reached {before}"
    if not manifest.task.why_not_defer:
        yield from _of_errors(earlier, later)
        yield from _of_misses(counts[0], counts[1], manifest.labels)


def _of_errors(earlier: Calibration, later: Calibration) -> Iterator[str]:
    for measure in [name for name in later.measures if name in earlier.measures][:1]:  # the default
        before, now = (fit.error_tests(measure).least_error() for fit in (earlier, later))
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
    """Of the rows of each label, or of their groups."""
    rows, places = np.nonzero(_listed(fit) >= 0)
    groups = rows if fit.tested_groups is None else fit.tested_groups[rows]
    pairs = np.unique(np.column_stack([_listed(fit)[rows, places], groups]), axis=0)
    return np.bincount(pairs[:, 0], minlength=labels)
