"""The rows that teach a shrunk model, those that judge it, and what they show."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import EdgeuqError, RowError, holding_warnings
from edgeuq.export.examples import example_arrays
from edgeuq.export.tasks import OUTPUT_EXPORTS
from edgeuq.modalities.sources import read_all
from edgeuq.modalities.tensors import row_width
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import draw_all, read_given, without_unseen
from edgeuq.runtime.plan import make_plan
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.tasks.task import read_open_truth
from edgeuq.uncertainty.groups import HoldOut, copies_among
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling

FEWEST_ROWS = 100
_MOST_ROWS, _MOST_VALUES = 100_000, 2**27
_HOLD_OUT = HoldOut("shrink", 0.08, 30, 1000)
_COLLAPSED = 0.5  # of what is to be gained over a model that ignores its input
_TIMED_ROWS = 30


def read_rows(example: Any, manifest: Manifest, reading: ReadOptions) -> tuple[Rows, Rows]:
    """Those to teach with, and those that take no part."""
    most = _MOST_ROWS  # texts are small, and pictures and clips stay in their files
    if manifest.preprocess.kind == "numbers":
        most = int(np.clip(_MOST_VALUES // row_width(manifest.inputs), FEWEST_ROWS, most))
    arrays = None if isinstance(example, str | os.PathLike) else example_arrays(example)
    if isinstance(example, str | os.PathLike):
        reader, several = manifest.modality.reader, manifest.listed_labels
        read = partial(read_all, Path(example), reader, reading, several=several, limit=most)
        try:
            rows = read()
        except RowError:  # which comes again, unless it is a label's
            rows = read(labelled=False)
        rows = without_unseen(rows, manifest, example)
    elif arrays and len(arrays) == len(manifest.inputs) > 1:
        names = [item.name for item in manifest.inputs]
        tables = map(arrays.__getitem__, names if arrays.keys() == {*names} else arrays)
        flat = [np.reshape(each, (len(each), -1))[:most] for each in tables]
        rows = read_given(np.hstack(flat), manifest, reading)
    else:
        given = next(iter(arrays.values())) if arrays and len(arrays) == 1 else example
        given = given if isinstance(given, Mapping) else given[:most]
        rows = read_given(list(given) if isinstance(given, tuple) else given, manifest, reading)
    hashes = row_hashes(rows.inputs)
    if (different := len(np.unique(hashes))) < FEWEST_ROWS:
        raise RowError(
            f"{option('--shrink')} needs {FEWEST_ROWS} different rows, and better thousands, but "
            f"{option('--example')} has {different:,}. Give it the model's training rows."
        )
    taught, held_out = map(rows.take, _HOLD_OUT.split(len(rows), copies_among(hashes)))
    if held_out.labels is not None:
        with suppress(RowError):  # labels only add a figure, so unusable ones are no fault
            truth = read_open_truth(
                manifest.task, held_out.labels, held_out.numbers, manifest.labels
            )
            held_out = replace(held_out, truth=truth.values)
    return taught, held_out


def judge(original: Engine, shrunk: Engine, rows: Rows) -> dict[str, float]:
    """The manifest's record. A model that has collapsed is refused."""
    task, outputs, checks = original.bundle.manifest.task, [], {"shrink_rows": float(len(rows))}
    for name, engine in (("original", original), ("own", shrunk)):
        with holding_warnings():
            (draws,) = draw_all(engine, rows, (engine.method(Sampling()),), (), lambda *_: None)
        outputs.append(draws.noise_free)
        checks[f"shrink_{name}_bytes"] = float(
            sum(f.size for f in engine.bundle.manifest.files.values())
        )
        if rows.truth is not None:
            summary = make_plan(engine, ScoreOptions()).summarise(draws)._summary
            figures = task.figures(
                task.outcomes(summary, rows.truth), engine.bundle.manifest.targets
            )
            checks[f"shrink_{name}_figure"] = next(iter(figures.values()))
    change = OUTPUT_EXPORTS[task.name].change
    own = change(*outputs)
    # Against the same answers on the wrong rows.
    by_chance = change(outputs[0], np.random.default_rng(0).permutation(outputs[1]))
    if own.same is not None:
        checks["shrink_agreement"] = float(own.same.mean())
    checks["shrink_change"] = float(own.size.mean())
    if not own.size.mean() <= _COLLAPSED * by_chance.size.mean():
        kept = "" if own.same is None else f"keeps {own.same.mean():.0%} of the answers, and "
        raise EdgeuqError(
            f"The shrunk model has collapsed, so no bundle was written: on {len(rows):,} rows it "
            f"{kept}lies {own.size.mean():.2g} from the original, where a guess lies "
            f"{by_chance.size.mean():.2g}. Lower {option('--shrink')}, or give more rows."
        )
    return checks


def time_against(original: Engine, shrunk: Engine, rows: Rows) -> float:
    """How many times as fast one prepared row is, on this machine."""
    some = [rows.take(np.array([at])).inputs for at in range(min(len(rows), _TIMED_ROWS))]

    def seconds(engine: Engine) -> Array:
        times, methods = [], (engine.method(Sampling()),)
        for prepared in map(engine.prepare, some):
            start = time.perf_counter()
            engine.draw(prepared, methods)
            times.append(time.perf_counter() - start)
        return np.array(times)

    rounds = [[seconds(engine) for engine in (original, shrunk)] for _ in range(3)]
    before, after = np.min(rounds, axis=0)
    return float(np.median(before / after))
