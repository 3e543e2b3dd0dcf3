"""Judging a reduced precision by its agreement with the fp32 bundle."""

from collections.abc import Callable
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.checking.parity import run_bundle
from edgeuq.export.planning.inputs import InputPlan
from edgeuq.export.planning.outputs import output_export
from edgeuq.runtime.engine.running import Engine
from edgeuq.spelling import option
from edgeuq.uncertainty.samplers import Sampling

_GENERATED_BATCHES, _GENERATED_ROWS = 8, 8
_WORST_MEAN_CHANGE = 0.03
_WORST_CLEAR_FLIPS = 0.02


def judge_precision(
    full: Engine,
    reduced: Engine,
    inputs: InputPlan,
    rows: Any,
    on_progress: Callable[[float], None],
) -> dict[str, float]:
    """The manifest's record of the comparison. A bad result is refused."""
    expected = _outputs(full, inputs, rows, lambda share: on_progress(share / 2))
    found = _outputs(reduced, inputs, rows, lambda share: on_progress(0.5 + share / 2))
    checks = {"precision_rows": float(len(expected)), "precision_real": float(rows is not None)}
    change, same, is_clear = output_export(full.bundle.manifest.task).change(expected, found)
    clear_flips = 0.0
    if same is not None and is_clear is not None:
        clear_flips = float(np.mean(~same & is_clear))
        checks["precision_agreement"] = float(same.mean())
    if not (change.mean() <= _WORST_MEAN_CHANGE and clear_flips <= _WORST_CLEAR_FLIPS):
        precision = reduced.bundle.manifest.precision
        remedy = (
            "" if rows is not None else f", or judge it on real rows with {option('--example')}"
        )
        raise EdgeuqError(
            f"{precision} changes this model too much, so no bundle was written: its outputs move "
            f"by {change.mean():.3f} on average (the limit is {_WORST_MEAN_CHANGE}), and "
            f"{clear_flips:.1%} of rows lose a clear label (the limit is "
            f"{_WORST_CLEAR_FLIPS:.0%}). Use {option('--precision', 'fp32')}{remedy}."
        )
    return checks | {
        "precision_mean_change": float(change.mean()),
        "precision_max_change": float(change.max()),
    }


def _outputs(
    engine: Engine, inputs: InputPlan, rows: Any, on_progress: Callable[[float], None]
) -> Array:
    if rows is None:
        probes = (
            inputs.generate(_GENERATED_ROWS, 8 + 4 * i, 30 + i) for i in range(_GENERATED_BATCHES)
        )
        return np.concatenate([run_bundle(engine, probe)[:, 0] for probe in probes])
    prepared, sizes = engine.prepare(rows), []

    def advance(size: int) -> None:
        sizes.append(size)
        on_progress(sum(sizes) / prepared.count)

    return engine.draw(prepared, (engine.method(Sampling()),), (), advance)[0].noise_free
