"""A monitor's state and summary: their stored formats, and keeping their files fresh."""

import contextvars
import glob
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from edgeuq.atomic import atomic_file
from edgeuq.bundle.documents import NewerFormatError, decode_document, encode_document
from edgeuq.errors import EdgeuqError, OptionError, first_line
from edgeuq.monitor.likeness import Likeness
from edgeuq.spelling import option
from edgeuq.version import FORMAT_VERSION

SUMMARY_FORMAT, STATE_FORMAT = "edgeuq-monitor", "edgeuq-monitor-state"

# A long run saves less and less often, to spare a device's flash.
_FIRST_SECONDS, _MOST_SECONDS, _SHARE_OF_RUN = 0.25, 30, 0.05


@dataclass(frozen=True, kw_only=True)
class Alarm:
    """A change that the monitor found. Rows are counted over the whole stream, from 1."""

    row: int  # the row at which the evidence became enough
    since: int  # about where the change began
    what: str  # a field that moved, or the option whose promise is broken
    message: str
    observed: float  # the share of rows that `message` tells of
    expected: float  # that share in the reference, or the most that was promised
    until: int  # the last row at which the evidence was found again
    repeat: bool = False  # whether it reminds of a change that an earlier alarm told of
    machine: str | None = None  # where a fleet is watched
    time: str | None = None  # of `row`, where the results are a log's


@dataclass(frozen=True, kw_only=True)
class Measured:
    """One promise of one version, by a drawn sample of labels."""

    version: str
    what: str  # the option that makes it
    name: str  # of the rate, such as "accepted answers are wrong"
    limit: float
    labels: int  # of that version, in all
    rate: float | None  # None where none of them bears on it
    low: float  # with 90% confidence, however often one looks
    high: float
    verdict: Literal["holds", "broken", "open"]
    more_labels: int | None  # that would settle an open one; None if far too many
    start: float  # the time of the first labelled row, in seconds since 1970
    end: float


@dataclass(frozen=True, kw_only=True)
class Period:
    """What one version answered in a stretch of real time."""

    start: int  # in seconds since 1970
    version: str
    rows: int
    deferred: int


@dataclass(frozen=True, kw_only=True)
class EventHistory:
    """One event's share of the rows, in each stretch of the stream."""

    name: str
    expected: float
    hits: tuple[float, ...]
    trials: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class SubjectHistory:
    what: str
    title: str
    events: tuple[EventHistory, ...]


@dataclass(frozen=True, kw_only=True)
class StreamSummary:
    """What a monitor has seen. It holds counts and no rows, and does not grow with the stream."""

    format: str = SUMMARY_FORMAT
    format_version: int = FORMAT_VERSION
    bundle: str
    options: str  # as flags of `score`
    reference_rows: int
    false_alarm_every: int
    every: int
    rows: int
    watched: int  # those that were looked at, and had a result
    errors: int  # those that had an `error` in its place
    labelled: int  # those of the watched that had a label
    alarm_count: int
    alarms: tuple[Alarm, ...]  # one for each change: the first ones and the latest
    stretch_rows: int  # how many rows each entry of a history spans
    subjects: tuple[SubjectHistory, ...]
    version: str | None = None  # that was watched last, where the results name theirs
    policy: str | None = None
    other_versions: int = 0  # the results that another gave, which are not watched
    machines: int = 0
    stride: int = field(default=1, compare=False)  # so many rows count as one, at the most
    period_seconds: int = 1
    periods: tuple[Period, ...] = ()
    measured: tuple[Measured, ...] = ()  # the latest version comes first
    unknown_labels: dict[str, int] = field(default_factory=dict)  # that the model lacks

    def __post_init__(self) -> None:
        counts = (self.rows, self.watched, self.errors, self.labelled, self.stretch_rows - 1)
        if min(*counts, self.period_seconds - 1, *(each.rows - 1 for each in self.periods)) < 0:
            raise ValueError("a count is negative")
        events = [event for subject in self.subjects for event in subject.events]
        lengths = {len(cells) for event in events for cells in (event.hits, event.trials)}
        if not lengths <= {-(-self.rows // self.stretch_rows)}:
            raise ValueError("its histories do not span its rows")


@dataclass(frozen=True, kw_only=True)
class Episode:
    """A change that may still be going on."""

    alarm: Alarm
    pace: int  # the most rows that its evidence has taken to gather
    told_at: int


@dataclass(frozen=True, kw_only=True)
class StoredTrack:
    """Its arrays are flat."""

    levels: tuple[float, ...]
    zero_rows: tuple[int, ...]
    trials: tuple[int, ...]
    hits: tuple[float, ...] | None  # None where every row counted fully, so that they follow
    alarms: int
    episode: Episode | None


@dataclass(frozen=True, kw_only=True)
class StoredMachine:
    tracks: dict[str, StoredTrack]
    likeness: Likeness


@dataclass(frozen=True, kw_only=True)
class Bookmark:
    """How far a file was read, and how to know it again."""

    name: str  # its latest path, and any column of labels
    results: int
    first: str  # a hash of the first result
    last: str  # and of the last that was read


class Condition(NamedTuple):
    """What an event counts."""

    side: int = 1  # -1 for the rows under the level, or without the label
    label: str | None = None
    level: float | None = None  # of a field, or the coverage
    expected: float = 0.0  # the share of rows that meet it in the reference, or that may


@dataclass(frozen=True, kw_only=True)
class Identity:
    """All that gives a state's sums their meaning. It holds no wording, so that may change."""

    calibration_file: str
    novelty_file: str
    raw: bool
    measure: str | None
    events: dict[str, tuple[Condition, ...]]  # by subject


@dataclass(frozen=True, kw_only=True)
class StoredState:
    format: str = STATE_FORMAT
    format_version: int = FORMAT_VERSION
    identity: Identity | None  # None if it is not known
    summary: StreamSummary
    machines: dict[str, StoredMachine]  # a single stream has an empty name
    bookmarks: tuple[Bookmark, ...]


Document = TypeVar("Document", StreamSummary, StoredState)


def write_document(path: Path, document: StreamSummary | StoredState) -> None:
    content = encode_document(document, separators=(",", ":"))
    with atomic_file(path) as stream:
        stream.write(content + b"\n")


def read_document(
    path: Path, kind: type[Document], what: str, remedy: str, **known: Any
) -> Document:
    try:
        return decode_document(kind, path.read_bytes(), kind.format, what, **known)
    except OSError as error:
        raise EdgeuqError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except ValueError as error:
        remedy = "Upgrade edgeuq." if isinstance(error, NewerFormatError) else remedy
        raise EdgeuqError(f"Cannot read {path}: {first_line(error)}. {remedy}") from error


@contextmanager
def sole_monitor(state: Path) -> Iterator[None]:
    """Two runs on one state would each lose what the other saw."""
    from filelock import FileLock, Timeout  # slow to import

    state = state.resolve()
    lock = state.with_name(f".{state.name}.lock")
    try:
        state.parent.stat()  # the lock would make a mistyped folder
        held = FileLock(lock, thread_local=False).acquire(blocking=False)
    except Timeout as error:
        raise OptionError(
            f"Another monitor is using {state}. Give each its own {option('--state')}."
        ) from error
    except OSError as error:
        raise EdgeuqError(f"Cannot write {state}: {error.strerror}. Check its folder.") from error
    with held:
        for partial in state.parent.glob(f".{glob.escape(state.name)}.*.partial"):
            partial.unlink()  # a kill left it
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


@contextmanager
def saving_meanwhile(save: Callable[[], None]) -> Iterator[None]:
    """A kill may come while the reader waits on a pipe, so another thread saves."""
    stopping, start = threading.Event(), time.monotonic()

    def keep_saving() -> None:
        while not stopping.wait(
            min(_FIRST_SECONDS + _SHARE_OF_RUN * (time.monotonic() - start), _MOST_SECONDS)
        ):
            with suppress(EdgeuqError):  # a full disk must not end the watch; the last save tells
                save()

    thread = threading.Thread(
        target=contextvars.copy_context().run, args=(keep_saving,), daemon=True
    )
    save()  # so that a wrong path fails at once
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()
        save()
