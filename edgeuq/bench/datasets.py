"""The rows that a bench scores: given, or made up where none are."""

import hashlib
from dataclasses import replace

import numpy as np

from edgeuq.bench.results import Data
from edgeuq.bundle import Manifest
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    file_of,
    name_of_rows,
    read_given,
    with_truth,
)
from edgeuq.runtime.plan import ScorePlan, rows_at_once
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.rows import row_hashes


def read_dataset(
    given: GivenRows,
    manifest: Manifest,
    options: ReadOptions | None,
    *,
    labelled: bool = True,
    groups: GivenGroups = None,
) -> Rows:
    rows = read_given(
        given,
        manifest,
        options,
        labelled=labelled,
        takes_encoded=False,
        groups=groups,
        is_foreign=not labelled,
    )
    name = path.absolute().name if (path := file_of(given)) else name_of_rows(given)
    return replace(with_truth(rows, manifest), labels=None, kept={}, errors={}, source=name)


def generate_dataset(manifest: Manifest) -> Rows:
    inputs = manifest.modality.made_up_rows(np.random.default_rng(0))
    return replace(Rows.numbered(inputs), source="the generated inputs")


def describe_dataset(rows: Rows) -> Data:
    digest = hashlib.sha256(b"" if rows.truth is None else rows.truth.tobytes())
    digest.update(row_hashes(rows.inputs).tobytes())
    labelled = rows.truth is not None
    return Data(name=rows.source, id=digest.hexdigest()[:16], rows=len(rows), labelled=labelled)


def piece_size(*plans: ScorePlan) -> int:
    return min(rows_at_once(*plans), 4096)  # the views take memory too
