"""Between a watch and what is stored of it."""

from dataclasses import asdict, fields, replace
from pathlib import Path

import numpy as np

from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.monitor.cusum import Sums, hits_behind
from edgeuq.monitor.state import (
    EventHistory,
    StoredMachine,
    StoredState,
    StoredTrack,
    StreamSummary,
    SubjectHistory,
    read_document,
)
from edgeuq.monitor.watch import STRETCHES, Machine, Seen, Track, Watch
from edgeuq.runtime.policy import flags_of
from edgeuq.spelling import option

_IN_BOTH = {each.name for each in fields(Seen)} & {each.name for each in fields(StreamSummary)}
_IN_BOTH -= {"machines"}


def summary_of(watch: Watch, seen: Seen) -> StreamSummary:
    used = -(-seen.rows // seen.stretch_rows)
    subjects = []
    for subject in watch.subjects:
        hits, trials = seen.histories[subject.what][:, :used].transpose(0, 2, 1).tolist()
        drawn = (subject.events[at] for at in subject.drawn)
        events = tuple(
            EventHistory(
                name=f"{event.among} that {event.happened}",
                expected=event.condition.expected,
                hits=tuple(its_hits),
                trials=tuple(its_trials),
            )
            for event, its_hits, its_trials in zip(drawn, hits, trials, strict=True)
        )
        subjects.append(SubjectHistory(what=subject.what, title=subject.title, events=events))
    return StreamSummary(
        bundle=watch.rules.bundle.name,
        options=flags_of(watch.rules),
        reference_rows=watch.reference.rows,
        false_alarm_every=int(watch.sensitivity.false_alarm_every),
        every=int(watch.sensitivity.every),
        subjects=tuple(subjects),
        machines=sum(map(bool, seen.machines)),
        stride=max((each.likeness.stride for each in seen.machines.values()), default=1),
        **{name: getattr(seen, name) for name in _IN_BOTH},
    )


def state_of(watch: Watch, seen: Seen) -> StoredState:
    def stored(track: Track) -> StoredTrack:
        sums = {name: tuple(values.ravel().tolist()) for name, values in vars(track.sums).items()}
        return StoredTrack(**sums, alarms=track.alarms, episode=track.episode)

    machines = {
        name: StoredMachine(tracks={w: stored(t) for w, t in tracks.items()}, likeness=likeness)
        for name, (tracks, likeness) in seen.machines.items()
    }
    summary = summary_of(watch, seen)
    return StoredState(
        identity=watch.identity, summary=summary, machines=machines, bookmarks=seen.bookmarks
    )


def _again() -> str:
    return f"To start again, delete it or name another file with {option('--state')}."


def read_state(watch: Watch, path: Path) -> StoredState:
    what, identity = "a monitor's state", asdict(watch.identity)
    return read_document(path, StoredState, what, _again(), identity=identity)


def restore(watch: Watch, state: StoredState, path: Path) -> None:
    """Only results that name their version can go on under another calibration."""
    summary, own, stored = state.summary, watch.identity, state.identity
    known = {what: each for what, each in own.events.items() if what != "novelty"}
    if not summary.version and stored not in (own, replace(own, events=known)):
        raise OptionError(
            f"{path} holds evidence against another calibration or other options: those of "
            f"{summary.bundle}, with {summary.options}. {_again()}"
        )
    events = stored.events if stored else {}
    same = [what for what, each in own.events.items() if events.get(what) == each]
    drawn, histories = {subject.what: subject.events for subject in summary.subjects}, {}
    try:
        if summary.rows > STRETCHES * summary.stretch_rows:
            raise ValueError
        for what in same:
            counts = np.array([(event.hits, event.trials) for event in drawn[what]])
            histories[what] = np.zeros_like(watch.seen.histories[what])
            histories[what][:, : counts.shape[2]] = counts.transpose(1, 2, 0)
        if any(each.tracks.keys() - events.keys() for each in state.machines.values()):
            raise KeyError
        machines = {
            name: Machine(
                {w: _track(watch, w, t) for w, t in each.tracks.items() if w in same}, each.likeness
            )
            for name, each in state.machines.items()
        }
    except (KeyError, IndexError, ValueError) as error:
        message = f"Cannot read {path}: some of its sums are missing. {_again()}"
        raise EdgeuqError(message) from error
    counted = {name: getattr(summary, name) for name in _IN_BOTH}
    watch.take_over(Seen(histories, machines, **counted, bookmarks=state.bookmarks), stored)


def _track(watch: Watch, what: str, kept: StoredTrack) -> Track:
    shape = Sums.starting(len(bounds := watch.bounds[what])).levels.shape
    levels, zeros, trials = (
        np.reshape(a, shape) for a in (kept.levels, kept.zero_rows, kept.trials)
    )
    hits = (
        hits_behind(levels, trials, bounds) if kept.hits is None else np.reshape(kept.hits, shape)
    )
    return Track(Sums(levels, zeros, trials, hits), kept.alarms, kept.episode)
