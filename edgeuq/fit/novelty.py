"""From known rows to a stored novelty fit, for the full model and for any exits."""

from dataclasses import dataclass, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part
from edgeuq.errors import OptionError, RowError, warn
from edgeuq.fit.distances import default_measure, fit_distances
from edgeuq.fit.exits.novelty import every_view, fit_exit_novelty, packed, store_novelty
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.early_exit import EveryExitEngine
from edgeuq.runtime.encoded import EncodedRows, hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import views_by_exit
from edgeuq.runtime.inputs import GivenRows, ShowStep, draw_all, read_given
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.evidence import HoldOut
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import Sampling

_MIN_ROWS = 10  # on each side of the split
_HOLD_OUT = HoldOut("novelty", 0.2, _MIN_ROWS, 1000)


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
    output: BundlePath = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> FittedNovelty:
    """Add the `novelty` and `hybrid` measures, from rows like those that the model knows.

    Labels are optional. `novelty` is a rank among the rows of `holdout`, else among a part of
    `data` that is set aside. The fit goes into the bundle, or into a copy at `output`. Exits get
    fits of their own, which keep novel rows from leaving, so their calibration lapses.
    """
    opened = open_snapshot(bundle)
    target = check_output(opened, output, force)
    if not (views := tuple(opened.manifest.encoders[0].views)):
        raise OptionError(
            f"{opened.name} offers no features to measure novelty on. Export a model that ends "
            "in a linear layer."
        )
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens))
    known, held_out = _read(engine, data, holdout, reading)
    views += (INPUT,)
    own_views, guards_exits = views, _can_guard_exits(opened, known, held_out)
    if guards_exits:  # one pass then serves both
        views = every_view(opened.manifest)
        engine = EveryExitEngine(opened, engine.device, threads, max_batch_tokens)
    labels = opened.manifest.labels
    classes = opened.manifest.task.read_groups(known, labels)

    (draws,) = draw_all(engine, known, (engine.method(Sampling()),), views, on_progress)
    if classes is None:
        classes = draws.noise_free.argmax(axis=1)
    measured = [name for name, head in opened.manifest.heads.items() if head.measures()]
    methods = tuple(engine.method(Sampling(name)) for name in measured or ["softmax"])
    drawn = draw_all(engine, held_out, methods, views, on_progress)
    measures = {
        name: default_measure(method, its_draws, labels)
        for name, method, its_draws in zip(measured, methods, drawn, strict=False)
    }

    on_progress("Fitting distances", None)
    fit = fit_distances(
        {name: draws.views[name] for name in own_views}, classes, drawn[0].views, measures
    )
    fitted_on, ranked_among = hashes_of(known.inputs), hashes_of(held_out.inputs)
    if holdout is not None:
        _warn_of_shared_rows(fitted_on, ranked_among)
        fit = replace(fit, ranked_only=np.setdiff1d(ranked_among, fitted_on))
    hashes = np.concatenate([fitted_on, ranked_among])
    part = pack_part(fitted_parts.NOVELTY, fitted_parts.novelty_key(opened), fit, hashes)
    parts = [part]
    if guards_exits:
        at_exits = fit_exit_novelty(
            engine, draws.views, classes, drawn[0].views, held_out, on_progress
        )
        parts.append(packed(opened, replace(at_exits, ranked_only=fit.ranked_only), hashes))
    if store_novelty(opened, parts, target, force):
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
        views={name: len(clusters.mean) for name, clusters in fit.views.items()},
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


def _warn_of_shared_rows(fitted_on: Array, ranked_among: Array) -> None:
    shared = np.count_nonzero(np.isin(ranked_among, fitted_on))
    if shared > fitted_parts.CHANCE_OVERLAP * len(ranked_among):
        warn(
            f"{shared:,} of the held-out rows are also among those that the fit is made on, so "
            f"{option('--max-novelty')} will defer more than it says. Hold out other rows."
        )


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
    reading: ReadOptions | None,
) -> tuple[Rows, Rows]:
    """The rows that shape the distances, and the rows that those are ranked among."""
    known = read_given(data, engine.bundle.manifest, reading)
    if holdout is not None:
        held_out = read_given(holdout, engine.bundle.manifest, reading, labelled=False)
    else:
        known, held_out = map(known.take, _HOLD_OUT.split(len(known)))
    if min(len(known), len(held_out)) < _MIN_ROWS:
        raise RowError(
            f"Novelty needs {_MIN_ROWS} rows to fit and {_MIN_ROWS} to hold out, and there are "
            f"{len(known):,} and {len(held_out):,}. Give more, and better thousands."
        )
    return known, held_out
