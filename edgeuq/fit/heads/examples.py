"""The rows that a head is trained on, each encoded once."""

from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import OptionError, RowError
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    ShowStep,
    draw_all,
    name_of_rows,
    no_labels,
    read_given,
    read_truth,
    read_with_holdout,
    with_groups,
)
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.evidence import Groups
from edgeuq.uncertainty.groups import HoldOut, copies_among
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
    training_hashes: Array | None = None  # of those that were not given as held out
    columns: tuple[str, ...] = ()


def read_examples(
    engine: Engine,
    data: GivenRows,
    holdout: GivenRows | None,
    ood: GivenRows | None,
    reading: ReadOptions | None,
    show: ShowStep,
    groups: GivenGroups = None,
) -> Examples:
    if "last" not in engine.bundle.manifest.encoders[0].views:
        raise OptionError(
            f"{engine.bundle.name} offers no features to fit a head on. Export a model that ends "
            "in a linear layer."
        )
    # Every file is read before any is encoded, so that a bad one costs no time.
    manifest = engine.bundle.manifest
    rows, held_out = read_with_holdout(data, holdout, groups, manifest, reading)
    files = [(rows, data, 2)] if held_out is None else [(rows, data, 1), (held_out, holdout, 1)]
    known = [(each, _truth(each, manifest, given, sides)) for each, given, sides in files]
    novel = None
    if ood is not None:
        named, reading = manifest.with_columns(rows.columns), with_groups(reading, groups)[0]
        novel = _enough(read_given(ood, named, reading, labelled=False), ood, 2)
    encoded = [encode(engine, each, truth, show) for each, truth in known]
    hashes = [hashes_of(each.inputs) for each, _ in known]
    together = copies_among(hashes[0], known[0][1]) if rows.groups is None else rows.groups
    return Examples(
        hold_out(encoded[0], together) if holdout is None else TrainingSplit(*encoded),
        np.concatenate(hashes),
        hold_out(encode(engine, novel, np.zeros(len(novel), np.int64), show)) if novel else None,
        hashes[0],
        rows.columns,
    )


def encode(engine: Engine, rows: Rows, truth: Array, show: ShowStep) -> Encoded:
    (draws,) = draw_all(engine, rows, (engine.method(Sampling()),), ("last",), show)
    return Encoded(draws.views["last"], draws.noise_free, truth)


def hold_out(rows: Encoded, groups: Groups = None) -> TrainingSplit:
    stay, held = _HOLD_OUT.split(len(rows), groups)
    if min(len(stay), len(held)) < _MIN_ROWS:
        raise RowError(
            f"These rows form too few groups to hold {_MIN_ROWS} rows out and train on as many. "
            f"Give more, or other rows as {option('--holdout')}."
        )
    return TrainingSplit(rows.take(stay), rows.take(held))


def _enough(rows: Rows, given: GivenRows, sides: int) -> Rows:
    if len(rows) < sides * _MIN_ROWS:
        raise RowError(
            f"Fitting needs {sides * _MIN_ROWS} rows, and {name_of_rows(given)} has "
            f"{len(rows)}. Give more, and better hundreds."
        )
    return rows


def _truth(rows: Rows, manifest: Manifest, given: GivenRows, sides: int) -> Array:
    if (truth := read_truth(_enough(rows, given, sides), manifest)) is None:
        raise no_labels(given)
    return truth
