"""From known rows to a stored novelty fit: class means and a shrunk covariance for each view."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import BundlePath, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.errors import OptionError, RowError
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.engine.running import Engine, Method
from edgeuq.runtime.given_rows import GivenRows, ShowStep, draw_all, read_given
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.novelty import Clusters, Novelty, combine, rank_table
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

_LEAST_SPREAD = 1e-3  # so that a view in which nothing varies does not magnify rounding errors
_MIN_ROWS = 10  # on each side of the split
_HOLD_OUT = HoldOut("novelty", 0.2, _MIN_ROWS, 1000)


@dataclass(frozen=True, kw_only=True)
class FittedNovelty:
    """What `fit_novelty` did."""

    rows: int
    held_out_rows: int
    classes: int
    labelled: bool  # if not, the classes are the model's own predictions
    views: dict[str, int]  # each one's width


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
    `data` that is set aside. The fit goes into the bundle, or into a copy at `output`.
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
    labels = opened.manifest.labels
    classes = opened.manifest.task.read_groups(known, labels)

    (draws,) = draw_all(engine, known, (engine.method(Sampling()),), views, on_progress)
    if classes is None:
        classes = draws.noise_free.argmax(axis=1)
    measured = [name for name, head in opened.manifest.heads.items() if head.measures()]
    methods = tuple(engine.method(Sampling(name)) for name in measured or ["softmax"])
    drawn = draw_all(engine, held_out, methods, views, on_progress)
    measures = {
        name: _default_measure(method, its_draws, labels)
        for name, method, its_draws in zip(measured, methods, drawn, strict=False)
    }

    on_progress("Fitting distances", None)
    fit = fit_distances(draws.views, classes, drawn[0].views, measures)
    hashes = np.concatenate([hashes_of(rows.inputs) for rows in (known, held_out)])
    part = pack_part(fitted_parts.NOVELTY, fitted_parts.novelty_key(opened), fit, hashes)
    store_parts(opened, [part], target, force)
    return FittedNovelty(
        rows=len(known),
        held_out_rows=len(held_out),
        classes=len(np.unique(classes)),
        labelled=known.labels is not None,
        views={name: len(clusters.mean) for name, clusters in fit.views.items()},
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


def _default_measure(method: Method, draws: Draws, labels: tuple[str, ...]) -> Array:
    output = method.head.output
    summary = OUTPUT_KINDS[output.kind](draws, output, np.array(labels, np.str_))
    values: Array = getattr(summary, method.head.measures()[0])
    return values


def fit_distances(
    known: Mapping[str, Array],
    classes: Array,
    held_out: Mapping[str, Array],
    measures: Mapping[str, Array],
) -> Novelty:
    """Views are [rows, width]. `measures` has each method's default measure on held-out rows."""
    views = {name: fit_clusters(features, classes) for name, features in known.items()}
    logs = [clusters.log_distance(held_out[name]) for name, clusters in views.items()]
    spreads = np.array([max(values.std(), _LEAST_SPREAD) for values in logs])
    return Novelty(
        views=views,
        spreads=spreads,
        ranks=rank_table(combine(logs, spreads)),
        measure_ranks={method: rank_table(values) for method, values in measures.items()},
    )


def shrunk_covariance(residuals: Array) -> Array:
    """Ledoit and Wolf's (2004) blend of the covariance with a multiple of the identity."""
    rows, width = residuals.shape
    covariance = residuals.T @ residuals / rows
    target = (np.trace(covariance) / width or 1.0) * np.eye(width)
    fourth_moment = np.square(np.vecdot(residuals, residuals)).mean()
    noise = (fourth_moment - np.square(covariance).sum()) / rows
    signal = np.square(covariance - target).sum()
    # The floor is for directions in which nothing varies, as after a layer norm.
    share = np.clip(noise / signal, 1e-4, 1) if signal else 1.0
    shrunk: Array = (1 - share) * covariance + share * target
    return shrunk


def fit_clusters(features: Array, classes: Array) -> Clusters:
    mean = features.mean(axis=0, dtype=np.float64).astype(np.float32)
    centred = features.astype(np.float64) - mean
    present, member = np.unique(classes, return_inverse=True)
    class_means = np.stack([centred[classes == label].mean(axis=0) for label in present])
    variances, axes = np.linalg.eigh(shrunk_covariance(centred - class_means[member]))
    whitening = np.ascontiguousarray((axes / np.sqrt(variances)).T, np.float32)
    return Clusters(mean, whitening, (class_means @ whitening.T).astype(np.float32))
