"""A novelty fit for each exit, so that an unfamiliar row takes none of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Manifest, Part
from edgeuq.bundle.parts import pack_part, store_parts
from edgeuq.fit.distances import clusters_of, default_measure, fit_distances
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.early_exit import EveryExitEngine, StagedEngine
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import views_by_exit
from edgeuq.runtime.inputs import ShowStep, draw_all
from edgeuq.runtime.policy import check_policy_is_kept
from edgeuq.tables import Rows
from edgeuq.uncertainty.exits import NOVELTY_AT_EXIT, ExitNovelty
from edgeuq.uncertainty.keyed import shuffled
from edgeuq.uncertainty.novelty import INPUT, rank_table
from edgeuq.uncertainty.samplers import Sampling

_GATE = 0.95
_MOST_KNOWN_ROWS = 3000  # of those that `fit exits` has just encoded once


def every_view(manifest: Manifest) -> tuple[str, ...]:
    """What an `EveryExitEngine` must give for `fit_exit_novelty`."""
    return (*(name for views in views_by_exit(manifest).values() for name in views), INPUT)


def fit_exit_novelty(
    engine: Engine,
    known: Mapping[str, Array],
    classes: Array,
    held_out_views: Mapping[str, Array],
    held_out: Rows,
    show: ShowStep,
) -> ExitNovelty:
    bundle, by_exit = engine.bundle, {}
    for depth, views in views_by_exit(bundle.manifest).items():
        own = {name: known[name] for name in (*views, INPUT)}
        by_exit[depth] = fit_distances(own, classes, held_out_views, {})
    # Which exit answers a row depends on these fits, so the rows go through the cascade with them.
    staged = StagedEngine(bundle, engine.device, engine.threads, engine.budget, reads_novelty=False)
    staged.novelty = ExitNovelty(by_exit=by_exit, gate=_GATE, ranks=np.array([[0.0, 1], [0, 1]]))
    methods = tuple(staged.method(Sampling(name)) for name in staged.methods)
    drawn = draw_all(staged, held_out, methods, (NOVELTY_AT_EXIT,), show)
    distances = staged.novelty.distance(drawn[0].views)
    return replace(
        staged.novelty.ranked(distances, held_out.groups, len(drawn[0].cut)),
        measure_ranks={
            name: rank_table(default_measure(method, draws, bundle.manifest.labels))
            for name, method, draws in zip(staged.methods, methods, drawn, strict=True)
        },
    )


def packed(bundle: Bundle, fit: ExitNovelty, hashes: Array) -> tuple[Part, bytes]:
    key = fitted_parts.novelty_key(bundle, early_exit=True)
    return pack_part(fitted_parts.EXIT_NOVELTY, key, fit, hashes)


def origin_of_ranks(held_out_hashes: Array, is_new: bool) -> dict[str, Any]:
    """The fields of a `Novelty` that say among which rows it ranks."""
    return {"ranked_only": np.unique(held_out_hashes)} if is_new else {"ranked_among": "training"}


def exit_novelty_part(
    like: Engine, known: Rows, held_out: Rows, is_new: bool, show: ShowStep, bundle: Bundle
) -> tuple[Part, bytes]:
    """For new exits in a bundle that has novelty. The classes are the model's own predictions.

    `is_new` says that the held-out rows were given as such, and are no part of the training file.
    """
    known = known.take(shuffled(len(known), "exits.novelty")[:_MOST_KNOWN_ROWS])
    engine = EveryExitEngine(bundle, like.device, like.threads, like.budget)
    methods, views = (engine.method(Sampling()),), every_view(bundle.manifest)
    (draws,), (others,) = (
        draw_all(engine, each, methods, views, show) for each in (known, held_out)
    )
    classes = clusters_of(draws.noise_free.argmax(axis=1), hashes_of(known.inputs))
    fit = fit_exit_novelty(engine, draws.views, classes, others.views, held_out, show)
    fit = replace(fit, **origin_of_ranks(hashes_of(held_out.inputs), is_new))
    return packed(
        bundle, fit, np.concatenate([hashes_of(known.inputs), hashes_of(held_out.inputs)])
    )


def store_novelty(
    bundle: Bundle,
    packed: Sequence[tuple[Part, bytes]],
    output: Path | None,
    force: bool,
    columns: tuple[str, ...] = (),
) -> bool:
    """In one swap. Says whether a calibration of early exit lapsed."""
    lapse = partial(fitted_parts.without_lapsed_gates, new=[part for part, _ in packed])
    store_parts(bundle, packed, output, force, check_policy_is_kept, columns=columns, first=lapse)
    return lapse(bundle.manifest).parts != bundle.manifest.parts
