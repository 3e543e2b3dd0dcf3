"""What a request asks, whichever protocol carried it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import BadRowError, RowError, first_line
from edgeuq.modalities import Modality
from edgeuq.modalities.sources import read_rows
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.serve.modalities import REQUEST_INPUTS
from edgeuq.spelling import offering
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.formats.json_rows import whole_object

MOST_ROWS = 1024
_MOST_CELLS = 2**20  # once records are laid out as a table, with a column for every key


class Refusal(Exception):
    """A request that gets this status, and the message as its `error`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Asked:
    inputs: Sequence[Any]
    sample_rate: Any = None
    may_skip: bool = True  # whether the answer has room for a row's `error`

    def __post_init__(self) -> None:
        check_row_count(len(self.inputs))
        keys = {key for row in self.inputs if isinstance(row, dict) for key in row}
        if len(keys) * len(self.inputs) > _MOST_CELLS:
            raise Refusal(413, f"The records have {len(keys):,} different keys. Send fewer.")


@dataclass(frozen=True)
class Answer:
    rows: Rows
    fields: Mapping[str, Array]  # of the good rows
    warnings: Sequence[str]


def check_row_count(count: int) -> None:
    if not count:
        raise Refusal(400, "There are no rows to score. Send at least one.")
    if count > MOST_ROWS:
        raise Refusal(
            413, f"A request may hold {MOST_ROWS:,} rows, and this has {count:,}. Split it."
        )


def json_object(content: bytes, example: str) -> dict[str, Any]:
    try:
        document = json.loads(content, object_pairs_hook=whole_object)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {first_line(error)}. Send {example}.") from error
    if not isinstance(document, dict) or not isinstance(document.get("inputs"), list):
        raise Refusal(400, f'The body has no list named "inputs". Send {example}.')
    return document


def read_asked(asked: Asked, modality: Modality, reading: ReadOptions) -> Rows:
    """Its rows, with the bad ones under `errors`."""
    own = REQUEST_INPUTS[modality.settings.kind]
    values: list[Any] = []
    errors = {}
    for at, row in enumerate(asked.inputs):
        try:
            values.append(own.value(row, asked.sample_rate, modality))
        except BadRowError as error:
            values.append(None)  # which every modality refuses, so the row keeps its place
            errors[at + 1] = str(BadRowError(at, error.reason))
    records = [row if isinstance(row, dict) else {} for row in asked.inputs]
    named = (
        [own or _by_name(row, modality) for own, row in zip(records, values, strict=True)]
        if {*reading.keep} - {"id"}
        else records
    )
    kept = {name: [record.get(name) for record in named] for name in reading.keep}
    if len(errors) == len(values):
        return replace(Rows.numbered([]), kept=kept, errors=errors)
    # Unlike a file's rows, only some requests may carry a label, or a column to keep.
    keys = {key for record in records for key in record}
    reading = replace(
        reading,
        on_error="skip",
        keep=tuple(name for name in reading.keep if name in keys),
        label_column=reading.label_column if reading.label_column in keys else None,
    )
    with offering(()):
        rows = read_rows(values, modality, reading)
    if len(rows) + len(rows.errors) != len(values):  # bare numbers, which made up one row
        if errors:
            raise RowError(errors[min(errors)], min(errors))
        return replace(rows, kept={name: [_by_name(values, modality).get(name)] for name in kept})
    return replace(rows, kept=kept, errors=rows.errors | errors) if kept or errors else rows


def _by_name(row: Any, modality: Modality) -> dict[str, Any]:
    """A bare text is kept as `text`, and bare numbers by the model's names for them."""
    if isinstance(row, str):
        return {"text": row}
    if isinstance(modality.reader, NumberReader) and isinstance(row, list | np.ndarray):
        cells = row.tolist() if isinstance(row, np.ndarray) else row
        return dict(zip(modality.reader.features, cells, strict=False))
    return {}
