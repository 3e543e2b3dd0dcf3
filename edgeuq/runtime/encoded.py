"""The encoder's outputs, kept so that any number of heads and fits can read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError, RowError
from edgeuq.formats import later_values
from edgeuq.modalities.reading import read_values
from edgeuq.runtime.devices.session import download
from edgeuq.runtime.engine.running import Engine, Method, Values, as_draws
from edgeuq.spelling import option
from edgeuq.tables.rows import row_hashes
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

OnRows = Callable[[int], None] | None  # called with each batch's number of rows


@dataclass(frozen=True, eq=False)
class _Batch:
    rows: Array  # their positions in the input; on a GPU, the last may be repeated
    tokens: int
    features: list[dict[str, Array]]  # for each encoder
    statistics: Array | None = None  # of the input; a pickle of an earlier release has none


@dataclass(frozen=True, eq=False)
class _Store:
    model: str
    batches: list[_Batch]
    hashes: Array
    truncated: Array  # bool [rows]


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
    """The rows, and how many of them were truncated."""
    _refuse_early_exit(engine)
    manifest = engine.bundle.manifest
    inputs = read_values(inputs, engine.modality)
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
    store = _Store(_model_of(engine.bundle), batches, row_hashes(inputs), truncated)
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
    if store.model != _model_of(engine.bundle):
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
    truncated = int(store.truncated[positions].sum())
    return [as_draws(outputs, seen, truncated) for outputs in joined[: len(methods)]]


def _view(engine: Engine, batch: _Batch, values: Values, name: str) -> Array:
    if name != INPUT:
        return engine.view(values, name, batch.tokens)
    if batch.statistics is None:
        raise RowError(
            "An earlier release encoded these rows, and kept nothing of the raw input, which "
            "novelty now reads. Encode them again."
        )
    return batch.statistics


def _model_of(bundle: Bundle) -> str:
    settings = bundle.manifest.preprocess
    return f"{bundle.weights_id} {settings}{later_values(settings) or ''}"


def _refuse_early_exit(engine: Engine) -> None:
    if engine.early_exit:
        raise OptionError(
            "Encoded rows go through every block, and early exit skips some. Pass the rows "
            f"themselves, or leave out {option('--early-exit')}."
        )
