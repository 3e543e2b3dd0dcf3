"""Example rows that can be trusted to show what a model's values are like in use."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.export.planning.examples import EXAMPLE_ROWS, example_arrays, is_given_as_arrays
from edgeuq.export.planning.inputs import InputEvidence, InputPlan, plan_inputs
from edgeuq.modalities.modality import Lengths, Prepared
from edgeuq.modalities.reading import read_chunks, read_values
from edgeuq.tables import Inputs
from edgeuq.tables.rows import row_hashes

_MOST_READ = 100_000
_LONGEST_JOINED, _ROWS_FOR_A_JOINED = 512, 8


def real_rows(given: InputEvidence, plan: InputPlan, first_rows: Any) -> Inputs:
    """Different rows from all over the example, in a seeded random order.

    Files are often sorted by class, so their first rows will not do. A tensor or an array in
    memory gives none, since it is often noise that only shows a shape.
    """
    example = given.example
    if first_rows is None or is_given_as_arrays(example):
        return []
    rows = first_rows if len(first_rows) < EXAMPLE_ROWS else _spread(given, plan)
    if not isinstance(example, str | os.PathLike):
        rows = read_values(rows, plan.modality, given.reading)
    positions = np.unique(row_hashes(rows), return_index=True)[1]  # in the order of their hashes
    return take(rows, positions)


def with_long_texts(rows: Inputs, lengths: Lengths, prepare: Callable[[Any], Prepared]) -> Inputs:
    """Adds texts that are several rows joined, since a few units grow far larger in long ones."""
    if not lengths.pads or (sizes := prepare(rows).lengths) is None:  # only texts are padded
        return rows
    most = min(lengths.most, _LONGEST_JOINED) / sizes.mean()
    if most < 2:
        return rows
    rng, joined = np.random.default_rng(0), list[Any]()
    for count in np.linspace(2, most, len(rows) // _ROWS_FOR_A_JOINED).tolist():
        parts = [rows[at] for at in rng.integers(len(rows), size=(round(count),))]
        columns = zip(*((each,) if isinstance(each, str) else each for each in parts), strict=False)
        first, *second = map(" ".join, columns)
        joined.append((first, *second) if second else first)
    return [*rows, *joined]


def take(rows: Inputs, positions: Any) -> Inputs:
    return [rows[at] for at in positions] if isinstance(rows, list) else rows[positions]


def _spread(given: InputEvidence, plan: InputPlan) -> Any:
    example = given.example
    if not isinstance(example, str | os.PathLike):
        return example[:: -(-len(example) // EXAMPLE_ROWS)]
    if (arrays := example_arrays(example)) is not None:
        thinned = {name: each[:: -(-len(each) // EXAMPLE_ROWS)] for name, each in arrays.items()}
        only, *others = thinned.values()
        return plan_inputs(replace(given, example=thinned if others else only))[1]
    kept: Inputs = []
    rng, keys, read = np.random.default_rng(0), np.empty(0), 0
    reading = replace(given.reading, on_error="skip")
    with closing(read_chunks(Path(example), plan.modality.reader, reading)) as chunks:
        for chunk in chunks:
            keys = np.concatenate([keys, rng.random(len(chunk))])
            lowest = np.argsort(keys)[:EXAMPLE_ROWS]
            kept, keys = take([*kept, *chunk.inputs], lowest), keys[lowest]
            if (read := read + len(chunk)) >= _MOST_READ:
                break
    return np.array(kept) if isinstance(chunk.inputs, np.ndarray) else kept
