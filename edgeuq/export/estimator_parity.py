"""Checking a conversion against the fitted estimator itself, on the user's raw rows."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, warn
from edgeuq.export.parity import TOLERANCE, refusal
from edgeuq.export.sources.source import Estimator
from edgeuq.export.tasks.plan import OutputPlan
from edgeuq.modalities.tabular.cells import CellRules
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.modalities.tabular.values import number_rows
from edgeuq.runtime.engine import Engine
from edgeuq.tables.table import show_all
from edgeuq.uncertainty.samplers import Sampling

_EQUAL = 1e-5
_MOST_ROUNDED = 0.01  # of the rows
_NUDGE = 1e-6  # a few steps of float32
_ROWS_FOR_A_GAP, _GAP_CELLS = 256, 2**22


def coded_rows(estimator: Estimator, frame: Any, reader: NumberReader) -> Array:
    """With NaN for a gap in any column."""
    rules = CellRules(reader.cells.categories, frozenset(range(len(estimator.columns))))
    cells = frame[list(estimator.columns)].set_axis(range(len(estimator.columns)), axis=1)
    return number_rows(cells.astype(object), NumberReader(reader.shape, (), rules))


def is_ordinary(table: Array, reader: NumberReader) -> Array:
    """Bool [rows]: those with only known categories, and only gaps that are taken."""
    table = table.reshape(len(table), -1)
    is_usable = np.asarray(~np.isnan(reader.cells.with_gaps_filled(table)).any(axis=1))
    is_usable[list(reader.cells.unseen(table))] = False
    return is_usable


def agreed_gaps(
    estimator: Estimator,
    candidates: Collection[int],
    reader: NumberReader,
    run: Callable[[Array], Array],
) -> list[int]:
    """The columns in which a gap gives what the library gives. `run` takes coded rows."""
    count = int(np.clip(_GAP_CELLS // len(estimator.columns) ** 2, 16, _ROWS_FOR_A_GAP))
    table = coded_rows(estimator, estimator.example, reader)
    usable = np.flatnonzero(is_ordinary(table, reader))
    rows = usable[np.argsort(np.isnan(table[usable]).any(axis=1), kind="stable")[:count]]
    frame, table = estimator.example.iloc[rows], table[rows]
    agrees = _differences(run(table), estimator.predict(frame)) <= TOLERANCE
    frame, table, agreed = frame[agrees], table[agrees], []
    for at in candidates if len(table) else ():
        name, with_gap = estimator.columns[at], table.copy()
        own = estimator.example[name]
        with_gap[:, at], changed = np.nan, frame.copy()
        changed[name] = frame[name].where(np.zeros(len(frame), bool))
        if own.dtype == object and own.isna().any():  # scikit-learn tells None from NaN
            changed[name] = np.full(len(frame), own[own.isna()].iloc[0], object)
        with suppress(ValueError, TypeError):  # the library refuses it too
            is_off = _differences(run(with_gap), estimator.predict(changed)) > TOLERANCE
            agreed += [at] if is_off.mean() <= _MOST_ROUNDED else []
    return agreed


def compare_with_estimator(
    estimator: Estimator, engine: Engine, outputs: OutputPlan
) -> dict[str, float]:
    reader = engine.modality.reader
    assert isinstance(reader, NumberReader)
    table = coded_rows(estimator, estimator.example, reader)
    has_gaps = np.flatnonzero(np.isnan(reader.cells.with_gaps_filled(table)).any(axis=0))
    if len(has_gaps):
        warn(
            f"Rows with a gap in {show_all([estimator.columns[at] for at in has_gaps])} will be "
            f"refused, since the converted model does not treat it as {estimator.library} does. "
            "To take them, train with an imputer, or with boosted trees."
        )
    if not (is_usable := is_ordinary(table, reader)).any():
        raise EdgeuqError("Each example row has a gap or an unknown category. Give other rows.")
    frame, prepared = estimator.example[is_usable], engine.prepare(table[is_usable])
    drawn = engine.draw(prepared, (engine.method(Sampling()),))[0].noise_free
    expected = estimator.predict(frame)
    differences = _differences(outputs.as_source(drawn), expected)
    if (is_off := ~(differences <= TOLERANCE)).any():
        coded = [estimator.columns[each.column] for each in reader.cells.categories]
        is_rounded = _is_near_a_split(estimator, frame[is_off], coded)
        if not is_rounded.all() or is_off.sum() > max(_MOST_ROUNDED * len(frame), len(frame) > 30):
            raise refusal(
                f"{is_off.sum():,} of {len(frame):,} example rows differ from the results of "
                f"{estimator.library}, by up to {differences.max():.2g}",
                "Rounding a scaled value moves it across a split; trees need no scaler, so train "
                "without one."
                if is_rounded.all() and estimator.library == "scikit-learn"
                else "Its converter does not reproduce some step or setting; train without that.",
            )
    return {"compared_rows": float(len(frame)), "rounded_rows": float((differences > _EQUAL).sum())}


def _is_near_a_split(estimator: Estimator, frame: Any, coded: list[Any]) -> Array:
    """Whether the library's own result moves when a row's numbers are rounded another way."""
    names = [name for name in frame.select_dtypes("number") if name not in coded]
    numbers, expected = frame[names].astype(float), estimator.predict(frame)
    steps = _NUDGE * (numbers.abs() + estimator.example[names].astype(float).abs().mean())
    moves = np.zeros(len(frame), bool)
    for sign in (1, -1):
        nudged = frame.copy()
        nudged[names] = numbers + sign * steps
        moves |= _differences(estimator.predict(nudged), expected) > TOLERANCE / 2
    return moves


def _differences(found: Array, expected: Array) -> Array:
    """Each row's largest. A single score of two classes is the second's."""
    found = found.reshape(len(expected), -1)[:, -expected.shape[1] :]
    if found.shape != expected.shape:
        return np.full(len(expected), np.inf)
    return np.asarray((np.abs(found - expected) / np.abs(expected).max(axis=0).clip(1)).max(axis=1))
