"""The rows that a head is trained on, each encoded once."""

from dataclasses import dataclass, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError, RowError
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import (
    GivenRows,
    ShowStep,
    draw_all,
    name_of_rows,
    read_given,
    require_truth,
)
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.evidence import HoldOut
from edgeuq.uncertainty.samplers import Sampling

_MIN_ROWS = 5  # on each side of a split
_HOLD_OUT = HoldOut("head", 0.15, _MIN_ROWS, 1500)


@dataclass(frozen=True, eq=False)
class Encoded:
    last: Array  # [rows, width]: the view of that name
    outputs: Array  # [rows, outputs]: the model's own
    truth: Array  # [rows]; zeros for rows out of distribution

    def __len__(self) -> int:
        return len(self.truth)

    def take(self, rows: Array) -> "Encoded":
        return Encoded(self.last[rows], self.outputs[rows], self.truth[rows])


@dataclass(frozen=True, eq=False)
class TrainingSplit:
    train: Encoded
    held_out: Encoded


@dataclass(frozen=True, eq=False)
class Examples:
    known: TrainingSplit
    hashes: Array  # of the known rows
    ood: TrainingSplit | None = None


def read_examples(
    engine: Engine,
    data: GivenRows,
    holdout: GivenRows | None,
    ood: GivenRows | None,
    reading: ReadOptions | None,
    show: ShowStep,
) -> Examples:
    if "last" not in engine.bundle.manifest.encoders[0].views:
        raise OptionError(
            f"{engine.bundle.name} offers no features to fit a head on. Export a model that ends "
            "in a linear layer."
        )
    # Every file is read before any is encoded, so that a bad one costs no time.
    files = [(data, 2)] if holdout is None else [(data, 1), (holdout, 1)]
    known = [_read(engine, path, reading, sides, labelled=True) for path, sides in files]
    novel = None if ood is None else _read(engine, ood, reading, 2, labelled=False)
    encoded = [encode(engine, rows, truth, show) for rows, truth in known]
    examples = Examples(
        hold_out(encoded[0]) if holdout is None else TrainingSplit(*encoded),
        np.concatenate([hashes_of(rows.inputs) for rows, _ in known]),
    )
    return replace(examples, ood=hold_out(encode(engine, *novel, show))) if novel else examples


def encode(engine: Engine, rows: Rows, truth: Array, show: ShowStep) -> Encoded:
    (draws,) = draw_all(engine, rows, (engine.method(Sampling()),), ("last",), show)
    return Encoded(draws.views["last"], draws.noise_free, truth)


def hold_out(rows: Encoded) -> TrainingSplit:
    return TrainingSplit(*map(rows.take, _HOLD_OUT.split(len(rows))))


def _read(
    engine: Engine, given: GivenRows, reading: ReadOptions | None, sides: int, *, labelled: bool
) -> tuple[Rows, Array]:
    manifest = engine.bundle.manifest
    rows = read_given(given, manifest, reading, labelled=labelled)
    if len(rows) < sides * _MIN_ROWS:
        raise RowError(
            f"Fitting needs {sides * _MIN_ROWS} rows, and {name_of_rows(given)} has "
            f"{len(rows)}. Give more, and better hundreds."
        )
    if not labelled:
        return rows, np.zeros(len(rows), np.int64)
    return rows, require_truth(rows, manifest, given)
