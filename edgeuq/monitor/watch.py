"""Following a stream: every subject's sums and history, and the alarms that they raise."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError, OptionError
from edgeuq.monitor.cusum import Crossing, Sums, thresholds_for
from edgeuq.monitor.events import Event, Subject, share_text, subjects_of
from edgeuq.monitor.state import (
    Alarm,
    Bookmark,
    Episode,
    EventHistory,
    Identity,
    StoredState,
    StoredTrack,
    StreamSummary,
    SubjectHistory,
    read_document,
)
from edgeuq.monitor.tasks import Fields
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.plan import ResultRules
from edgeuq.spelling import option

STRETCHES = 128  # of a history. When they are full, each pair becomes one.
_FIRST_ALARMS, _LATEST_ALARMS = 20, 80  # that are kept
# While a change lasts, its sums cross again and again. It is over once they have not for this
# many times the rows that a crossing took, and as many more.
_PATIENCE, _LEAST_PATIENCE = 4, 100
# It is told again when it has lasted this many times as long, and as many more rows.
_REMINDER, _LEAST_REMINDER = 10, 1000


@dataclass(frozen=True)
class Sensitivity:
    false_alarm_every: int
    every: int

    def __post_init__(self) -> None:
        for flag, count, least in (
            ("--false-alarm-every", self.false_alarm_every, 2),
            ("--every", self.every, 1),
        ):
            if not isinstance(count, Integral) or not least <= count < 2**62:
                raise OptionError(
                    f"{option(flag)} is a whole number of rows from {least} up, not {count!r}."
                )


@dataclass(frozen=True, eq=False)
class Track:
    sums: Sums
    history: Array  # [2, stretches, drawn events]: hits, and trials
    alarms: int = 0
    episode: Episode | None = None


@dataclass(frozen=True, eq=False)
class Seen:
    """All that is known of a stream. It is replaced whole, so it can be saved at any moment."""

    tracks: Mapping[str, Track]
    rows: int = 0
    watched: int = 0
    errors: int = 0
    labelled: int = 0
    stretch_rows: int = 1
    alarms: tuple[Alarm, ...] = ()
    bookmarks: tuple[Bookmark, ...] = ()
    untold: Alarm | None = None  # the latest reminder that was not yet due


@dataclass(frozen=True, eq=False)
class NewResults:
    """The stream's next rows. Only those that are looked at and have a result are listed."""

    count: int
    errors: int
    rows: Array
    fields: Fields
    labelled: Array = field(default_factory=lambda: np.zeros(0, int))  # places in `rows`
    truth: Array = field(default_factory=lambda: np.zeros(0))  # of those


class SubjectStatus(NamedTuple):
    alarms: int
    is_alarming: bool
    evidence: float  # the highest share of its threshold that a sum has reached


class Watch:
    def __init__(self, rules: ResultRules, sensitivity: Sensitivity) -> None:
        fit, self.reference = fitted_parts.require_reference(rules.bundle, rules.sampling)
        self.sensitivity = sensitivity
        self.subjects = subjects = subjects_of(rules, fit, self.reference)
        # Each subject has an equal share of the false alarms, however many events it has.
        between = len(subjects) * sensitivity.false_alarm_every
        self._bounds = {each.what: np.array([e.bound for e in each.events]) for each in subjects}
        self._thresholds = {w: thresholds_for(each, between) for w, each in self._bounds.items()}
        self.identity = Identity(
            calibration_file=self.reference.calibration_file,
            novelty_file=rules.novelty_file,
            raw=bool(rules.options.raw),
            measure=rules.measure,
            events={each.what: tuple(e.condition for e in each.events) for each in subjects},
        )
        self.seen = Seen(
            {
                each.what: Track(
                    Sums.starting(len(each.events)), np.zeros((2, STRETCHES, len(each.drawn)))
                )
                for each in subjects
            }
        )

    def next_rows(self, count: int) -> tuple[Array, Array]:
        """The numbers of the stream's next rows, and which of them are looked at."""
        rows = self.seen.rows + np.arange(1, count + 1)
        return rows, (rows - 1) % self.sensitivity.every == 0

    def observe_all(self, fields: Fields) -> list[Alarm]:
        """For results that are known to fit, and have no labels."""
        rows, chosen = self.next_rows(len(fields["prediction"]))
        fields = {name: values[chosen] for name, values in fields.items()}
        return self.observe(NewResults(len(rows), 0, rows[chosen], fields))

    def observe(self, new: NewResults, bookmarks: tuple[Bookmark, ...] = ()) -> list[Alarm]:
        """Any `bookmarks` take effect together with the rows."""
        seen = _with_room_for(self.seen, self.seen.rows + new.count)
        tracks, found = dict(seen.tracks), []
        labelled = {name: values[new.labelled] for name, values in new.fields.items()}
        for subject in self.subjects:
            rows = new.rows[new.labelled] if subject.needs_labels else new.rows
            if not len(rows):
                continue
            what, fields = subject.what, labelled if subject.needs_labels else new.fields
            hits = np.asarray(subject.hits(fields, new.truth), float)
            sums, crossings = tracks[what].sums.advanced(
                rows, hits, self._bounds[what], self._thresholds[what]
            )
            history = tracks[what].history.copy()
            drawn, stretches = hits[:, subject.drawn], (rows - 1) // seen.stretch_rows
            np.add.at(history[0], stretches, np.nan_to_num(drawn))
            np.add.at(history[1], stretches, ~np.isnan(drawn))
            tracks[what] = replace(tracks[what], sums=sums, history=history)
            found += [(crossing, subject) for crossing in crossings]
        told, kept, untold = [], list(seen.alarms), seen.untold
        for crossing, subject in sorted(found, key=lambda each: each[0].row):
            tracks[subject.what], alarm, is_due = self._crossed(
                tracks[subject.what], subject, crossing, kept
            )
            told += [alarm] if is_due else []
            untold = untold if is_due else alarm
        del kept[_FIRST_ALARMS:-_LATEST_ALARMS]
        self.seen = replace(
            seen,
            tracks=tracks,
            rows=seen.rows + new.count,
            watched=seen.watched + len(new.rows),
            errors=seen.errors + new.errors,
            labelled=seen.labelled + len(new.labelled),
            alarms=tuple(kept),
            untold=untold,
            bookmarks=bookmarks or seen.bookmarks,
        )
        return told

    def status(self) -> dict[str, SubjectStatus]:
        """Of the subjects that need no labels."""
        seen, found = self.seen, {}
        for what in (subject.what for subject in self.subjects if not subject.needs_labels):
            track = seen.tracks[what]
            evidence = float((track.sums.levels / self._thresholds[what]).max())
            found[what] = SubjectStatus(track.alarms, self._lasts(track, seen.rows), evidence)
        return found

    def _lasts(self, track: Track, row: int) -> bool:
        if (episode := track.episode) is None:
            return False
        patience = _PATIENCE * episode.pace + _LEAST_PATIENCE * self.sensitivity.every
        return row - episode.alarm.until <= patience

    def _crossed(
        self, track: Track, subject: Subject, crossing: Crossing, kept: list[Alarm]
    ) -> tuple[Track, Alarm, bool]:
        """The track after it, its alarm, and whether to tell of that. It updates `kept`."""
        row, pace, episode = crossing.row, crossing.row - crossing.since + 1, track.episode
        event = subject.events[crossing.event]
        if episode is None or not self._lasts(track, crossing.since):
            kept.append(alarm := _alarm(subject.what, event, crossing, None))
            episode = Episode(alarm=alarm, pace=pace, told_at=row)
            return replace(track, alarms=track.alarms + 1, episode=episode), alarm, True
        first, longer = episode.alarm, replace(episode.alarm, until=row)
        if first in kept:
            kept[kept.index(first)] = longer
        is_due = row - first.since >= _REMINDER * (episode.told_at - first.since) + _LEAST_REMINDER
        told_at = row if is_due else episode.told_at
        episode = Episode(alarm=longer, pace=max(pace, episode.pace), told_at=told_at)
        return replace(track, episode=episode), _alarm(subject.what, event, crossing, first), is_due


def _alarm(what: str, event: Event, crossing: Crossing, first: Alarm | None) -> Alarm:
    share, hits = crossing.hits / crossing.trials, f"{round(crossing.hits, 1):,.10g}"
    rows = f"{crossing.trials:,} {event.among} ({share_text(share)})"
    told = f": since about row {crossing.since:,}, {hits} of"
    if first:
        told = f", as since about row {first.since:,}: {hits} of the last"
    return Alarm(
        row=crossing.row,
        since=first.since if first else crossing.since,
        what=what,
        message=f"{event.moved}{told} {rows} {event.happened}, {event.against}.",
        observed=round(share, 6),
        expected=round(event.condition.expected, 6),
        until=crossing.row,
        repeat=first is not None,
    )


def _with_room_for(seen: Seen, rows: int) -> Seen:
    while rows > STRETCHES * seen.stretch_rows:
        tracks = {}
        for what, track in seen.tracks.items():
            pairs = track.history[:, ::2] + track.history[:, 1::2]
            tracks[what] = replace(track, history=np.hstack([pairs, np.zeros_like(pairs)]))
        seen = replace(seen, tracks=tracks, stretch_rows=2 * seen.stretch_rows)
    return seen


def summary_of(watch: Watch, seen: Seen, bundle: str, options: str) -> StreamSummary:
    used = -(-seen.rows // seen.stretch_rows)
    subjects = []
    for subject in watch.subjects:
        hits, trials = seen.tracks[subject.what].history[:, :used].transpose(0, 2, 1).tolist()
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
    state = read_document(
        path, StoredState, "a monitor's state", again, identity=asdict(watch.identity)
    )
    summary = state.summary
    known = {what: each for what, each in watch.identity.events.items() if what != "novelty"}
    if state.identity not in (watch.identity, replace(watch.identity, events=known)):
        raise OptionError(
            f"{path} holds evidence against another calibration or other options: those of "
            f"{summary.bundle}, with {summary.options}. {again}"
        )
    histories, tracks = {subject.what: subject.events for subject in summary.subjects}, {}
    try:
        if summary.rows > STRETCHES * summary.stretch_rows:
            raise ValueError
        for what, new in watch.seen.tracks.items():
            if state.identity and what not in state.identity.events:  # it is watched from here on
                tracks[what] = new
                continue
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
