"""What a request asks, whichever protocol carried it, and the limits on that."""

import functools
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from edgeuq.arrays import Array
from edgeuq.backports import catch_warnings
from edgeuq.errors import BadRowError, EdgeuqWarning, RowError, first_line
from edgeuq.folders import module_for
from edgeuq.modalities import Modality
from edgeuq.modalities.reading import read_rows
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.remedies import offering

MOST_BYTES = 2**24  # in one request
MOST_ROWS = 1024
_MOST_CELLS = 2**22  # once records are laid out as a table, with a column for every key
QUEUE_REQUESTS = 256  # that have begun to arrive, and are not yet answered
QUEUE_BYTES = 2**26
QUEUE_ROWS = 8192
BODY_SECONDS = 30


class Refusal(Exception):
    """A request that gets this status, and the message as its `error`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class TensorLayout(NamedTuple):
    """As the Open Inference Protocol describes one. A size of -1 may be anything."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class RequestInput(Protocol):
    """How one modality's rows travel. Its folder's `serve` module offers one as `INPUT`."""

    takes_files: bool  # whether a request's body may be one row's file

    def tensor(self, modality: Any) -> TensorLayout: ...

    def value(self, row: Any, sample_rate: Any) -> Any:
        """From a JSON value, bytes or a tensor's row to what `Modality.rows` takes.

        It never gives anything that would be read as a path. It refuses with a `BadRowError`,
        whose position does not matter.
        """


def input_of(modality: Modality) -> RequestInput:
    return _input_of_kind(type(modality))


@functools.cache
def _input_of_kind(kind: type) -> RequestInput:
    own: RequestInput = module_for("serve", kind).INPUT
    return own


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
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not JSON: {first_line(error)}. Send {example}.") from error
    if not isinstance(document, dict) or not isinstance(document.get("inputs"), list):
        raise Refusal(400, f'The body has no list named "inputs". Send {example}.')
    return document


def read_asked(asked: Asked, modality: Modality, reading: ReadOptions) -> Rows:
    """Its rows, with the bad ones under `errors`."""
    own = input_of(modality)
    values: list[Any] = []
    errors = {}
    for at, row in enumerate(asked.inputs):
        try:
            values.append(own.value(row, asked.sample_rate))
        except BadRowError as error:
            values.append(None)  # which every modality refuses, so the row keeps its place
            errors[at + 1] = str(BadRowError(at, error.reason))
    records = [row if isinstance(row, dict) else {} for row in asked.inputs]
    kept = {name: [record.get(name) for record in records] for name in reading.keep}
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
        return replace(rows, kept={name: [None] for name in kept})
    return replace(rows, kept=kept, errors=rows.errors | errors) if kept or errors else rows


@contextmanager
def noting_warnings(notes: list[str]) -> Iterator[None]:
    """What would warn a Python caller goes to the client, and not into the server's log."""
    with catch_warnings(record=True) as caught:
        warnings.simplefilter("always", EdgeuqWarning)
        yield
    notes += [str(each.message) for each in caught if each.category is EdgeuqWarning]
