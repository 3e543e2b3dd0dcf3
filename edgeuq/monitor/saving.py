"""Between what a watch has seen and its files, which are kept fresh while it waits for rows."""

import contextvars
import glob
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.monitor import stored
from edgeuq.monitor.stored import StoredState, StoredTrack, StreamSummary
from edgeuq.monitor.sums import Sums
from edgeuq.monitor.watching import STRETCHES, Seen, Track, Watch
from edgeuq.spelling import option

# A long run saves less and less often, to spare a device's flash.
_FIRST_SECONDS, _MOST_SECONDS, _SHARE_OF_RUN = 0.25, 30, 0.05


def summary_of(watch: Watch, seen: Seen, bundle: str, options: str) -> StreamSummary:
    used = -(-seen.rows // seen.stretch_rows)
    subjects = []
    for subject in watch.subjects:
        hits, trials = seen.tracks[subject.what].history[:, :used].transpose(0, 2, 1).tolist()
        drawn = (subject.events[at] for at in subject.drawn)
        events = tuple(
            stored.EventHistory(
                name=f"{event.among} that {event.happened}",
                expected=event.condition.expected,
                hits=tuple(its_hits),
                trials=tuple(its_trials),
            )
            for event, its_hits, its_trials in zip(drawn, hits, trials, strict=True)
        )
        subjects.append(
            stored.SubjectHistory(what=subject.what, title=subject.title, events=events)
        )
    return StreamSummary(
        bundle=bundle,
        options=options,
        reference_rows=watch.reference.rows,
        false_alarm_every=int(watch.sensitivity.false_alarm_every),
        every=int(watch.sensitivity.every),
        rows=seen.rows,
        watched=seen.watched,
        errors=seen.errors,
        labelled=seen.labelled,
        alarm_count=sum(track.alarms for track in seen.tracks.values()),
        alarms=seen.alarms,
        stretch_rows=seen.stretch_rows,
        subjects=tuple(subjects),
    )


def state_of(watch: Watch, seen: Seen, summary: StreamSummary) -> StoredState:
    tracks = {
        what: StoredTrack(
            **{name: tuple(values.ravel().tolist()) for name, values in vars(track.sums).items()},
            alarms=track.alarms,
            episode=track.episode,
        )
        for what, track in seen.tracks.items()
    }
    return StoredState(
        identity=watch.identity, summary=summary, tracks=tracks, bookmarks=seen.bookmarks
    )


def restored(watch: Watch, path: Path) -> Seen:
    again = f"To start again, delete it or name another file with {option('--state')}."
    state = stored.read_document(
        path, StoredState, "a monitor's state", again, identity=asdict(watch.identity)
    )
    summary = state.summary
    if state.identity != watch.identity:
        raise OptionError(
            f"{path} holds evidence against another calibration or other options: those of "
            f"{summary.bundle}, with {summary.options}. {again}"
        )
    histories, tracks = {subject.what: subject.events for subject in summary.subjects}, {}
    try:
        if summary.rows > STRETCHES * summary.stretch_rows:
            raise ValueError
        for what, new in watch.seen.tracks.items():
            kept, shape = state.tracks[what], new.sums.levels.shape
            sums = (np.reshape(a, shape) for a in (kept.levels, kept.zero_rows, kept.trials))
            counts = np.array([(event.hits, event.trials) for event in histories[what]])
            history = np.zeros_like(new.history)
            history[:, : counts.shape[2]] = counts.transpose(1, 2, 0)
            tracks[what] = Track(Sums(*sums), history, kept.alarms, kept.episode)
    except (KeyError, IndexError, ValueError) as error:
        raise EdgeuqError(f"Cannot read {path}: some of its sums are missing. {again}") from error
    counted = ("rows", "watched", "errors", "labelled", "stretch_rows", "alarms")
    return Seen(tracks, **{n: getattr(summary, n) for n in counted}, bookmarks=state.bookmarks)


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
