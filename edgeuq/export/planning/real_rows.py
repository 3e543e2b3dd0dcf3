"""Example rows that can be trusted to show what a model's values are like in use."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.export.planning.examples import EXAMPLE_ROWS, example_arrays, is_given_as_arrays
from edgeuq.export.planning.inputs import InputEvidence, InputPlan, plan_inputs
from edgeuq.modalities.reading import read_chunks, read_values
from edgeuq.tables import Inputs
from edgeuq.tables.rows import row_hashes

_MOST_READ = 100_000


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
