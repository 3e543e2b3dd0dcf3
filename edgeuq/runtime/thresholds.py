"""From the limits that were asked for to the thresholds that keep all of them at once."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError, RowError
from edgeuq.runtime import fitted_parts
from edgeuq.spelling import option
from edgeuq.tables.labels import match_labels
from edgeuq.tables.table import show, show_all
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import Cover, rows_for_coverage
from edgeuq.uncertainty.evidence import Tally, among, highest_quantile
from edgeuq.uncertainty.limits import Chances, Deferral, miss_floor, too_few_rows
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.options import ScoreOptions, miss_pairs
from edgeuq.uncertainty.samplers import Sampling


def make_deferral(
    bundle: Bundle,
    sampling: Sampling,
    options: ScoreOptions,
    fit: Calibration | None,
    novelty: Novelty | None,
    measure: str | None,
    knows_novelty: bool,
) -> Deferral | None:
    """`knows_novelty` says that the calibration measured its rows with this novelty fit."""
    if (novel_above := options.max_novelty) is not None:
        _check_resolved(novelty, novel_above)
    if fit is None or not (options.max_miss or options.max_error):
        if novelty is None or novel_above is None:
            return None
        defers_cut = fit.defers_cut if fit and fit.cut is not None else novelty.defers_cut
        return Deferral(novel_above=novel_above, defers_cut=defers_cut)

    command = fitted_parts.calibrate_command(bundle, sampling)
    chances = fitted_parts.read_chances(bundle, sampling, fit) if options.max_miss else None
    if options.max_miss and chances is None:
        raise OptionError(
            f"The stored calibration lacks what {option('--max-miss')} needs. Calibrate again "
            f"with: {command}"
        )
    if options.max_error is not None:
        for name in (measure, *(() if novel_above is None else ("novelty",))):
            if name not in fit.measures or (name in ("novelty", "hybrid") and not knows_novelty):
                raise OptionError(
                    f"The stored calibration has no thresholds for {name} as it is now fitted, "
                    f"which {option('--max-error')} needs here. On rows that `fit novelty` was "
                    f"not fitted on, run: {command}"
                )
    return joint_deferral(fit, chances, options, bundle.manifest.labels, str(measure))


def with_widths(
    by_novelty: Deferral | None, cover: Cover, fit: Calibration, knows_novelty: bool
) -> Deferral:
    assert cover.widest is not None
    if by_novelty and not (knows_novelty and "novelty" in fit.measures):
        raise OptionError(
            f"The stored calibration does not know this novelty fit, which {option('--max-width')} "
            f"needs beside {option('--max-novelty')}. Calibrate again."
        )
    spans = cover.widest / cover.limits
    return replace(by_novelty or Deferral(), widest_spans=spans, defers_cut=fit.defers_cut)


def joint_deferral(
    fit: Calibration,
    chances: Chances | None,
    options: ScoreOptions,
    labels: Sequence[str],
    measure: str,
) -> Deferral:
    """Deferring more rows can only lower the misses, but can raise the error among the rest.

    So the limit on errors comes last, and is tested on the rows that the other two leave.
    """
    limits, floors = miss_limits_by_index(options, labels), {}
    kept, uncertain_above = np.ones(len(fit.mistakes), bool), None
    if chances:
        floors = _miss_floors(fit, chances, limits, labels)
        kept &= ~chances.deferred(floors, fit.mistakes)
    if options.max_error is not None:
        if options.max_novelty is not None:
            kept &= fit.measures["novelty"] <= options.max_novelty
        uncertain_above = fit.deferral_threshold(measure, options.max_error, kept)
    return Deferral(
        novel_above=options.max_novelty,
        miss_floors=floors,
        miss_limits=limits,
        uncertain_above=uncertain_above,
        defers_cut=fit.defers_cut,
    )


def _miss_floors(
    fit: Calibration, chances: Chances, limits: dict[int, float], labels: Sequence[str]
) -> dict[int, float]:
    floors, truth = {}, fit.truth.reshape(len(fit.truth), -1)
    for label, limit in limits.items():
        rows, places = np.nonzero((truth == label) & fit.decided()[fit.tested, None])
        own, groups = chances.of_truth[rows, places], among(fit.tested_groups, rows)
        if (floor := miss_floor(own, limit, groups, fit.risk)) is None:
            tally = Tally.of(np.zeros(len(own), bool), groups)
            raise too_few_rows(labels[label], limit, tally, len(fit.mistakes), fit.risk)
        floors[label] = floor
    return floors


def refuse_training_rows(bundle: Bundle, sampling: Sampling, fit: Calibration, flag: str) -> None:
    """`calibrate` leaves them out, but a later fit may show that its rows were such."""
    if fit.common_inputs or not fitted_parts.parts_of(bundle, fitted_parts.TRAINING):
        return
    known = fitted_parts.are_training_rows(
        bundle, fitted_parts.calibration_hashes(bundle, sampling)
    )
    if known.sum() > fitted_parts.CHANCE_OVERLAP * len(known):
        raise OptionError(
            f"{option(flag)} cannot be promised: {known.sum():,} of the calibration's rows have "
            "since been given to `edgeuq fit` as training rows, which a model finds too easy. On "
            f"rows that it never saw, run: {fitted_parts.calibrate_command(bundle, sampling)}"
        )


def miss_limits_by_index(options: ScoreOptions, labels: Sequence[str]) -> dict[int, float]:
    """A label may be written in any way that a file's may."""
    limits: dict[int, float] = {}
    for written, limit in miss_pairs(options.max_miss) or ():
        try:
            label = int(match_labels([written], np.ones(1, int), labels)[0])
        except RowError as error:
            raise OptionError(
                f"{option('--max-miss')} names {show(written)}, which is not one of this model's "
                f"labels. Write one of {show_all(labels)}."
            ) from error
        if label in limits:
            raise OptionError(f"{option('--max-miss')} names {labels[label]} twice. Drop one.")
        limits[label] = float(limit)
    return limits


def _check_resolved(novelty: Novelty | None, level: float) -> None:
    if novelty is None:
        raise OptionError(
            f"{option('--max-novelty')} needs to know what familiar rows are like. Add that with: "
            "edgeuq fit novelty TRAIN --holdout VALIDATION"
        )
    if novelty.ranked_among == "training":
        raise OptionError(
            f"{option('--max-novelty')} needs rows that the model never saw, since those are "
            "stranger than its training rows. Give some to `edgeuq calibrate DATA`, or to: "
            "edgeuq fit novelty TRAIN --holdout VALIDATION"
        )
    if (rows := novelty.held_out_rows) < (needed := rows_for_coverage(level)):
        raise OptionError(
            f"{option('--max-novelty', level)} needs {needed:,} held-out rows, and novelty is "
            f"ranked among {rows:,}. The nearest that they support is "
            f"{option('--max-novelty', highest_quantile(rows))}. For more, give that many "
            "independent rows, or groups, to: edgeuq fit novelty TRAIN --holdout VALIDATION"
        )
