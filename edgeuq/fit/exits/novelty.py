"""A novelty fit for each exit, so that an unfamiliar row takes none of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Manifest, Part, update_bundle
from edgeuq.bundle.parts import pack_part
from edgeuq.fit.distances import default_measure, fit_distances
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.early_exit import EveryExitEngine, StagedEngine
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import views_by_exit
from edgeuq.runtime.inputs import ShowStep, draw_all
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
    return replace(
        staged.novelty,
        ranks=rank_table(drawn[0].views[NOVELTY_AT_EXIT][:, 0]),
        measure_ranks={
            name: rank_table(default_measure(method, draws, bundle.manifest.labels))
            for name, method, draws in zip(staged.methods, methods, drawn, strict=True)
        },
        held_out_rows=len(held_out),
    )


def packed(bundle: Bundle, fit: ExitNovelty, hashes: Array) -> tuple[Part, bytes]:
    key = fitted_parts.novelty_key(bundle, early_exit=True)
    return pack_part(fitted_parts.EXIT_NOVELTY, key, fit, hashes)


def add_exit_novelty(
    bundle: Bundle, like: Engine, known: Rows, held_out: Rows, show: ShowStep
) -> None:
    """For new exits in a bundle that has novelty. The classes are the model's own predictions."""
    known = known.take(shuffled(len(known), "exits.novelty")[:_MOST_KNOWN_ROWS])
    with bundle.loading():
        engine = EveryExitEngine(bundle, like.device, like.threads, like.budget)
    methods, views = (engine.method(Sampling()),), every_view(bundle.manifest)
    (draws,), (others,) = (
        draw_all(engine, each, methods, views, show) for each in (known, held_out)
    )
    classes = draws.noise_free.argmax(axis=1)
    fit = fit_exit_novelty(engine, draws.views, classes, others.views, held_out, show)
    fit = replace(fit, ranked_only=hashes_of(held_out.inputs))
    part = packed(
        bundle, fit, np.concatenate([hashes_of(known.inputs), hashes_of(held_out.inputs)])
    )
    store_novelty(bundle, [part], None, False)


def store_novelty(
    bundle: Bundle, new: Sequence[tuple[Part, bytes]], output: Path | None, force: bool
) -> bool:
    """In one swap. Says whether a calibration lapsed, which other gates before it make happen."""
    gates = [part.file for part, _ in new if part.kind == fitted_parts.EXIT_NOVELTY]
    replaced = [(part.kind, part.fitted_to) for part, _ in new]

    def has_lapsed(part: Part) -> bool:
        is_of_exits = fitted_parts.EXITS in part.fitted_to and "method" in part.fitted_to
        return is_of_exits and gates not in ([], [part.fitted_to.get(fitted_parts.NOVELTY)])

    def change(manifest: Manifest) -> Manifest:
        kept = (part for part in manifest.parts if (part.kind, part.fitted_to) not in replaced)
        parts = (*(part for part in kept if not has_lapsed(part)), *(part for part, _ in new))
        return replace(manifest, parts=parts)

    files = {part.file: content for part, content in new}
    update_bundle(bundle, files, change, output=output, force=force)
    return any(map(has_lapsed, bundle.manifest.parts))
