"""From known rows to a stored novelty fit, for the full model and for any exits."""

from dataclasses import dataclass, replace

import numpy as np

from edgeuq.bundle import Bundle, BundlePath, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part
from edgeuq.errors import OptionError, RowError, warn
from edgeuq.fit.distances import clusters_of, default_measure, fit_distances
from edgeuq.fit.exits.novelty import (
    every_view,
    fit_exit_novelty,
    origin_of_ranks,
    packed,
    store_novelty,
)
from edgeuq.limits import WIDEST_TABLE
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.early_exit import EveryExitEngine
from edgeuq.runtime.encoded import EncodedRows, hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import views_by_exit
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    ShowStep,
    draw_all,
    read_with_holdout,
)
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.groups import HoldOut, copies_among
from edgeuq.uncertainty.novelty import INPUT, MIN_ROWS
from edgeuq.uncertainty.samplers import Sampling

_HOLD_OUT = HoldOut("novelty", 0.2, MIN_ROWS, 1000)


@dataclass(frozen=True, kw_only=True)
class FittedNovelty:
    """What `fit_novelty` did."""

    rows: int  # how many rows the distances were fitted to
    held_out_rows: int  # how many rows `novelty` is a rank among
    classes: int
    labelled: bool  # if not, the classes are the model's own predictions
    views: dict[str, int]  # the width of each vector of features that it reads
    statistics: int = 0  # how many statistics of the raw input it reads
    exits: int = 0  # how many early exits got a fit of their own


def fit_novelty(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    holdout: GivenRows | None = None,
    groups: GivenGroups = None,
    output: BundlePath = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> FittedNovelty:
    """Add the `novelty` and `hybrid` measures, from rows like those that the model knows.

    Labels are optional. `novelty` is a rank among the rows of `holdout`. Without those it is one
    among a part of `data`, and `max_novelty` waits until `calibrate` has ranked new rows. The fit
    goes into the bundle, or into a copy at `output`. Exits get fits of their own, which keep novel
    rows from leaving, so their calibration lapses.
    """
    opened = open_snapshot(bundle)
    target = check_output(opened, output, force)
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens))
    views, statistics = tuple(opened.manifest.encoders[0].views), engine.prepare.statistics
    if not views and not (statistics.are_own_values and statistics.width <= WIDEST_TABLE):
        raise OptionError(
            f"{opened.name} offers no features to measure novelty on. Export a model that ends "
            f"in a linear layer, or one that takes a table of up to {WIDEST_TABLE:,} columns."
        )
    known, held_out, is_new = _read(engine, data, holdout, groups, reading)
    views += (INPUT,)
    own_views, guards_exits = views, _can_guard_exits(opened, known, held_out)
    if guards_exits:  # one pass then serves both
        views = every_view(opened.manifest)
        engine = EveryExitEngine(opened, engine.device, threads, max_batch_tokens)
    labels = opened.manifest.labels
    classes = opened.manifest.task.read_clusters(known, labels)

    (draws,) = draw_all(engine, known, (engine.method(Sampling()),), views, on_progress)
    if classes is None:
        classes = draws.noise_free.argmax(axis=1)
    fitted_on, ranked_among = hashes_of(known.inputs), hashes_of(held_out.inputs)
    clusters = clusters_of(classes, fitted_on)
    measured = [name for name, head in opened.manifest.heads.items() if head.measures()]
    methods = tuple(engine.method(Sampling(name)) for name in measured or ["softmax"])
    drawn = draw_all(engine, held_out, methods, views, on_progress)
    measures = {
        name: default_measure(method, its_draws, labels)
        for name, method, its_draws in zip(measured, methods, drawn, strict=False)
        if not opened.manifest.targets  # each of which has a measure of its own
    }

    on_progress("Fitting distances", None)
    own = {name: draws.views[name] for name in own_views}
    fit = fit_distances(own, clusters, drawn[0].views, measures, statistics)
    fit = fit.ranked(fit.distance(drawn[0].views), held_out.groups, len(drawn[0].cut))
    origin = origin_of_ranks(ranked_among, is_new)
    hashes = np.concatenate([fitted_on, ranked_among])
    key = fitted_parts.novelty_key(opened)
    part = pack_part(fitted_parts.NOVELTY, key, replace(fit, **origin), hashes)
    parts = [
        fitted_parts.training_part(fitted_on if is_new else hashes, fitted_parts.NOVELTY),
        part,
    ]
    if guards_exits:
        at_exits = fit_exit_novelty(
            engine, draws.views, clusters, drawn[0].views, held_out, on_progress
        )
        parts.append(packed(opened, replace(at_exits, **origin), hashes))
    if store_novelty(opened, parts, target, force, known.columns):
        warn(
            f"Novel rows now skip the exits, so the calibration for {option('--early-exit')} has "
            "lapsed. Run again: edgeuq calibrate DATA --early-exit"
        )
    _warn_of_lapsed_calibrations(opened, part[0].file)
    return FittedNovelty(
        rows=len(known),
        held_out_rows=len(held_out),
        classes=len(np.unique(classes)),
        labelled=known.labels is not None,
        views={name: width for name, width in fit.reads.items() if name != INPUT},
        statistics=fit.reads.get(INPUT, 0),
        exits=len(at_exits.by_exit) - 1 if guards_exits else 0,
    )


def _can_guard_exits(bundle: Bundle, *given: Rows) -> bool:
    if bundle.manifest.early_exit is None:
        return False
    if not views_by_exit(bundle.manifest):
        why = "the exits offer no features. Fit them again, with: edgeuq fit exits DATA"
    elif any(isinstance(rows.inputs, EncodedRows) for rows in given):
        why = "encoded rows do not hold what the exits compute. Pass the rows themselves."
    else:
        return True
    warn(f"This fit does not apply with {option('--early-exit')}, since {why}")
    return False


def _warn_of_lapsed_calibrations(earlier: Bundle, new_file: str) -> None:
    is_replaced = fitted_parts.novelty_file(earlier) not in ("", new_file)
    defers = not earlier.manifest.task.why_not_defer
    calibrations = fitted_parts.parts_of(earlier, fitted_parts.CALIBRATION)
    is_calibrated = any(fitted_parts.EXITS not in part.fitted_to for part in calibrations)
    if is_replaced and defers and is_calibrated:
        warn(
            f"The stored calibration does not know this fit, so {option('--max-error')} will not "
            f"go with {option('--max-novelty')}, novelty or hybrid until you calibrate again."
        )


def _read(
    engine: Engine,
    data: GivenRows,
    holdout: GivenRows | None,
    groups: GivenGroups,
    reading: ReadOptions | None,
) -> tuple[Rows, Rows, bool]:
    """The rows that shape the distances, those that rank them, and whether these are new."""
    manifest = engine.bundle.manifest
    known, held_out = read_with_holdout(
        data, holdout, groups, manifest, reading, needs_labels=False
    )
    hashes = hashes_of(known.inputs)
    if held_out is not None and len(held_out) >= MIN_ROWS:
        theirs = hashes_of(held_out.inputs)
        seen = np.isin(theirs, hashes) | fitted_parts.are_training_rows(engine.bundle, theirs)
        if seen.mean() > fitted_parts.CHANCE_OVERLAP:
            warn(f"Left out {seen.sum():,} of the held-out rows, which are training rows too.")
        held_out = held_out.take(np.flatnonzero(~seen)) if sum(~seen) >= MIN_ROWS else None
    is_new = held_out is not None
    if held_out is None:
        together = copies_among(hashes) if known.groups is None else known.groups
        known, held_out = map(known.take, _HOLD_OUT.split(len(known), together))
    different = len(np.unique(hashes_of(known.inputs)))
    if min(different, len(held_out)) < MIN_ROWS:
        raise RowError(
            f"Novelty needs {MIN_ROWS} rows to fit and {MIN_ROWS} to hold out, and there are "
            f"{different:,} and {len(held_out):,}, without copies. Give more, and better thousands."
        )
    return known, held_out, is_new
