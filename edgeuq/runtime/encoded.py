"""The encoder's outputs, kept so that any number of heads and fits can read them.

Users store pickles of these three classes, which name this module. So they stay here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, migrate
from edgeuq.bundle.documents import decode
from edgeuq.errors import BadRowsError, OptionError, RowError
from edgeuq.modalities import Preprocess
from edgeuq.modalities.tabular.shapes import unseen_categories
from edgeuq.runtime.devices.session import download
from edgeuq.runtime.engine import Engine, Method, Values, as_draws
from edgeuq.spelling import option
from edgeuq.tables.rows import row_hashes
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws
from edgeuq.version import FORMAT_VERSION

OnRows = Callable[[int], None] | None  # called with each batch's number of rows


@dataclass(frozen=True, eq=False)
class _Batch:
    rows: Array  # their positions in the input; on a GPU, the last may be repeated
    tokens: int
    features: list[dict[str, Array]]  # for each encoder
    statistics: Array | None = None  # of the raw input


@dataclass(frozen=True, eq=False)
class _Store:
    weights_id: str
    settings: dict[str, Any]  # the modality's, as plain data
    batches: list[_Batch]
    hashes: Array
    truncated: Array  # bool [rows]
    format_version: int

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(migrate.lift_encoded_rows(stored))
        if self.format_version > FORMAT_VERSION:
            raise RowError(
                "A later release encoded these rows. Upgrade edgeuq, or encode them again."
            )

    def is_from(self, bundle: Bundle) -> bool:
        """A setting that the rows do not state had its default."""
        own = bundle.manifest.preprocess
        return self.weights_id == bundle.weights_id and decode(Preprocess, self.settings) == own


class EncodedRows:
    """Rows that have been through the encoder, as `Predictor.encode` gives them.

    A slice, a mask or an array of positions selects some of them.
    """

    def __init__(self, store: _Store, positions: Array) -> None:
        self._store = store
        self._positions = positions

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, rows: Any) -> "EncodedRows":
        return EncodedRows(self._store, np.atleast_1d(self._positions[rows]))

    def __repr__(self) -> str:
        return f"EncodedRows({len(self)} rows)"


def encode_rows(engine: Engine, inputs: Any) -> tuple[EncodedRows, int]:
    """From rows as `Modality.rows` gives them. With how many of them were truncated."""
    _refuse_early_exit(engine)
    manifest = engine.bundle.manifest
    if (table := manifest.table) and (unseen := unseen_categories(inputs, table)):
        raise BadRowsError({at: f"{why}, or score it unencoded." for at, why in unseen.items()})
    prepared = engine.prepare(inputs)
    positions = np.arange(prepared.count)
    read = {
        name for head in manifest.heads.values() for each in head.graphs for name in each.inputs
    }
    read |= set(manifest.encoders[0].views.values())
    batches = []
    for rows, tokens in engine.batches(prepared, (engine.method(Sampling()),)):
        feed = engine.feed(prepared, rows, tokens)
        values = [engine.run_encoder(at, feed) for at in range(len(manifest.encoders))]
        features = [{name: download(each[name]) for name in read & set(each)} for each in values]
        batches.append(_Batch(positions[rows], tokens, features, engine.prepare.statistics(feed)))
    truncated = np.isin(positions, prepared.truncated_rows)
    model = engine.bundle.weights_id, msgspec.to_builtins(manifest.preprocess)
    store = _Store(*model, batches, row_hashes(inputs), truncated, FORMAT_VERSION)
    return EncodedRows(store, positions), prepared.truncated


def hashes_of(inputs: Any) -> Array:
    if isinstance(inputs, EncodedRows):
        return np.asarray(inputs._store.hashes[inputs._positions])
    return row_hashes(inputs)


def draw(
    engine: Engine,
    inputs: Any,
    methods: tuple[Method, ...],
    views: Sequence[str] = (),
    on_progress: OnRows = None,
) -> list[Draws]:
    """Each method's draws for any rows, which go through the encoder unless they already have."""
    if not isinstance(inputs, EncodedRows):
        return engine.draw(engine.prepare(inputs), methods, views, on_progress)
    _refuse_early_exit(engine)
    store, positions = inputs._store, inputs._positions
    if not store.is_from(engine.bundle):
        raise RowError(
            f"These rows were encoded by another model than {engine.bundle.name}. "
            "Encode them again with this one."
        )
    if not len(positions):
        raise RowError("There are no rows to score. Pass at least one.")
    wanted = np.zeros(len(store.hashes), bool)
    wanted[positions] = True
    drawn, order = [], []
    for batch in store.batches:
        if not (kept := wanted[batch.rows]).any():
            continue
        values = [dict(each) for each in batch.features]  # a head may add its plain outputs
        outputs = [engine.sample(values, each, batch.tokens, len(kept)) for each in methods]
        outputs += [_view(engine, batch, values, name) for name in views]
        drawn.append([output[kept] for output in outputs])
        order.append(batch.rows[kept])
        if on_progress is not None:
            on_progress(len(np.unique(order[-1])))
    place = np.zeros(len(wanted), np.int64)
    place[np.concatenate(order)] = np.arange(sum(map(len, order)))
    joined = [np.concatenate(parts)[place[positions]] for parts in zip(*drawn, strict=True)]
    seen = dict(zip(views, joined[len(methods) :], strict=True))
    cut = np.flatnonzero(store.truncated[positions]).tolist()
    return [as_draws(outputs, seen, cut) for outputs in joined[: len(methods)]]


def _view(engine: Engine, batch: _Batch, values: Values, name: str) -> Array:
    if name != INPUT:
        return engine.view(values, name, batch.tokens)
    if batch.statistics is None:
        raise RowError(
            "These encoded rows hold nothing of the raw input, which this bundle's novelty reads. "
            "Encode them again."
        )
    return batch.statistics


def _refuse_early_exit(engine: Engine) -> None:
    if engine.early_exit:
        raise OptionError(
            "Encoded rows go through every block, and early exit skips some. Pass the rows "
            f"themselves, or leave out {option('--early-exit')}."
        )
