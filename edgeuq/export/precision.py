"""Judging a reduced precision by its agreement with the fp32 bundle."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.modalities.plan import InputPlan
from edgeuq.export.parity import run_bundle
from edgeuq.export.tasks import OUTPUT_EXPORTS
from edgeuq.runtime.engine import Engine
from edgeuq.spelling import option
from edgeuq.tasks import Task
from edgeuq.uncertainty.samplers import Sampling

_GENERATED_BATCHES, _GENERATED_ROWS = 8, 8
_WORST_MEAN_CHANGE = 0.03
_WORST_CLEAR_FLIPS = 0.02


@dataclass(frozen=True)
class Agreement:
    mean_change: float
    max_change: float
    same_labels: float | None  # None where answers are not labels
    clear_flips: float

    def is_within(self, share_of_limits: float = 1) -> bool:
        is_near = self.mean_change <= share_of_limits * _WORST_MEAN_CHANGE
        return is_near and self.clear_flips <= share_of_limits * _WORST_CLEAR_FLIPS


def agreement(task: Task, expected: Array, found: Array) -> Agreement:
    change, same, is_clear = OUTPUT_EXPORTS[task.name].change(expected, found)
    sizes = float(change.mean()), float(change.max())
    if same is None or is_clear is None:
        return Agreement(*sizes, None, 0.0)
    return Agreement(*sizes, float(same.mean()), float(np.mean(~same & is_clear)))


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
    measured = agreement(full.bundle.manifest.task, expected, found)
    if measured.same_labels is not None:
        checks["precision_agreement"] = measured.same_labels
    if not measured.is_within():
        precision = reduced.bundle.manifest.precision
        remedy = (
            "" if rows is not None else f", or judge it on real rows with {option('--example')}"
        )
        raise EdgeuqError(
            f"{precision} changes this model too much, so no bundle was written: its outputs move "
            f"by {measured.mean_change:.3f} on average (the limit is {_WORST_MEAN_CHANGE}), and "
            f"{measured.clear_flips:.1%} of rows lose a clear label (the limit is "
            f"{_WORST_CLEAR_FLIPS:.0%}). Use {option('--precision', 'fp32')}{remedy}."
        )
    return checks | {
        "precision_mean_change": measured.mean_change,
        "precision_max_change": measured.max_change,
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
