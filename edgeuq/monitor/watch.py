"""Following a stream: every subject's sums and history, and the alarms that they raise."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.monitor.cusum import Crossing, Sums, thresholds_for
from edgeuq.monitor.events import Subject, share_text, subjects_of
from edgeuq.monitor.likeness import MOST_EVENTS, Likeness, Usual
from edgeuq.monitor.state import (
    Alarm,
    Bookmark,
    Episode,
    Identity,
    Period,
)
from edgeuq.monitor.tasks import Fields
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.rules import ResultRules
from edgeuq.spelling import option
from edgeuq.tables.table import show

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
    alarms: int = 0
    episode: Episode | None = None


class Machine(NamedTuple):
    tracks: Mapping[str, Track]  # by subject; one that is left out has no evidence yet
    likeness: Likeness = Likeness()


@dataclass(frozen=True, eq=False)
class Seen:
    """All that is known of a stream. It is replaced whole, so it can be saved at any moment."""

    histories: Mapping[str, Array]  # by subject, [2, stretches, drawn events]: hits, and trials
    machines: Mapping[str, Machine] = field(default_factory=dict)
    rows: int = 0
    watched: int = 0
    errors: int = 0
    other_versions: int = 0
    labelled: int = 0
    unknown_labels: dict[str, int] = field(default_factory=dict)
    stretch_rows: int = 1
    alarm_count: int = 0
    alarms: tuple[Alarm, ...] = ()
    period_seconds: int = 1
    periods: tuple[Period, ...] = ()
    version: str | None = None
    policy: str | None = None
    bookmarks: tuple[Bookmark, ...] = ()
    untold: Alarm | None = None  # the latest reminder that was not yet due


@dataclass(frozen=True, eq=False)
class NewResults:
    """The stream's next rows. Only those that are looked at and have a result are listed."""

    count: int
    rows: Array
    fields: Fields
    labelled: Array = field(default_factory=lambda: np.zeros(0, int))  # places in `rows`
    truth: Array = field(default_factory=lambda: np.zeros(0))  # of those
    machines: Sequence[str] = ()  # each row's, where a fleet is watched
    times: Sequence[str | None] = ()  # each row's, where that is known


class SubjectStatus(NamedTuple):
    alarms: int
    is_alarming: bool
    evidence: float  # the highest share of its threshold that a sum has reached


class Watch:
    def __init__(self, rules: ResultRules, sensitivity: Sensitivity) -> None:
        fit, self.reference = fitted_parts.require_reference(rules.bundle, rules.sampling)
        self.rules, self.sensitivity = rules, sensitivity
        self.subjects = subjects = subjects_of(rules, fit, self.reference)
        # Each subject has an equal share of the false alarms, however many events it has.
        between = len(subjects) * sensitivity.false_alarm_every
        self.bounds = {each.what: np.array([e.bound for e in each.events]) for each in subjects}
        self._thresholds = {w: thresholds_for(each, between) for w, each in self.bounds.items()}
        self.identity = Identity(
            calibration_file=self.reference.calibration_file,
            novelty_file=rules.novelty_file,
            raw=bool(rules.options.raw),
            measure=rules.measure,
            events={each.what: tuple(e.condition for e in each.events) for each in subjects},
        )
        self.seen = Seen({e.what: np.zeros((2, STRETCHES, len(e.drawn))) for e in subjects})
        usual = [
            (each.events[at].condition.expected, number)
            for number, each in enumerate(subjects)
            if not each.needs_labels
            for at in each.drawn
        ]
        self._usual = Usual(*np.array(usual[:MOST_EVENTS]).T)

    def take_over(self, seen: Seen, earlier: Identity | None) -> None:
        """Go on with a stream. A subject keeps its evidence only if that still means the same."""
        own = self.identity
        same = {
            what
            for what, events in own.events.items()
            if earlier
            and replace(earlier, events=own.events) == own
            and earlier.events.get(what) == events
        }
        histories = {
            w: seen.histories[w] if w in same else 0 * h for w, h in self.seen.histories.items()
        }
        machines = {
            name: each._replace(tracks={w: t for w, t in each.tracks.items() if w in same})
            for name, each in seen.machines.items()
        }
        self.seen = replace(seen, histories=histories, machines=machines)

    def next_rows(self, count: int) -> tuple[Array, Array]:
        """The numbers of the stream's next rows, and which of them are looked at."""
        rows = self.seen.rows + np.arange(1, count + 1)
        return rows, (rows - 1) % self.sensitivity.every == 0

    def observe_all(self, fields: Fields, time: str | None = None) -> list[Alarm]:
        """For results that are known to fit, and have no labels."""
        rows, chosen = self.next_rows(len(fields["prediction"]))
        fields = {name: values[chosen] for name, values in fields.items()}
        return self.observe(NewResults(len(rows), rows[chosen], fields, times=[time] * len(rows)))

    def observe(self, new: NewResults, **changes: Any) -> list[Alarm]:
        """Any other `changes` to what was seen take effect together with the rows."""
        seen = _with_room_for(self.seen, self.seen.rows + new.count)
        histories, machines, hits = dict(seen.histories), dict(seen.machines), {}
        labelled = {name: values[new.labelled] for name, values in new.fields.items()}
        for subject in self.subjects:
            if len(rows := new.rows[new.labelled] if subject.needs_labels else new.rows):
                what, fields = subject.what, labelled if subject.needs_labels else new.fields
                hits[what] = np.asarray(subject.hits(fields, new.truth), float)
                histories[what] = history = histories[what].copy()
                drawn, stretches = hits[what][:, subject.drawn], (rows - 1) // seen.stretch_rows
                np.add.at(history[0], stretches, np.nan_to_num(drawn))
                np.add.at(history[1], stretches, ~np.isnan(drawn))
        found, names = [], np.array(new.machines or [""] * len(new.rows), object)
        for name in dict.fromkeys(names):
            machine = machines.get(name, Machine({}))
            machines[name], crossed = self._advanced(machine, new, hits, names == name)
            found += [(*each, name) for each in crossed]
        told, kept, untold = [], list(seen.alarms), seen.untold
        for crossing, subject, name in sorted(found, key=lambda each: each[0].row):
            time = new.times[int(new.rows.searchsorted(crossing.row))] if new.times else None
            tracks, alarm = (
                dict(machines[name].tracks),
                partial(_alarm, subject, crossing, name, time),
            )
            track, raised, is_due = self._crossed(tracks[subject.what], crossing, alarm, kept)
            machines[name] = machines[name]._replace(tracks=tracks | {subject.what: track})
            told += [raised] if is_due else []
            untold = untold if is_due else raised
        del kept[_FIRST_ALARMS:-_LATEST_ALARMS]
        self.seen = replace(
            seen,
            histories=histories,
            machines=machines,
            rows=seen.rows + new.count,
            watched=seen.watched + len(new.rows),
            labelled=seen.labelled + len(new.labelled),
            alarm_count=seen.alarm_count + sum(not each.repeat for each in told),
            alarms=tuple(kept),
            untold=untold,
            **changes,
        )
        return told

    def _advanced(
        self, machine: Machine, new: NewResults, hits: Mapping[str, Array], is_own: Array
    ) -> tuple[Machine, list[tuple[Crossing, Subject]]]:
        """False alarms go by each machine's own rows, so a fleet has as few as one stream."""
        rows, has_own_label = new.rows[is_own], is_own[new.labelled]
        labelled = rows.searchsorted(new.rows[new.labelled[has_own_label]])
        events = [hits[e.what][is_own][:, e.drawn] for e in self.subjects if not e.needs_labels]
        likeness, weights, of_labels = machine.likeness.advanced(
            np.hstack(events)[:, :MOST_EVENTS] > 0, self._usual, labelled
        )
        tracks, found = dict(machine.tracks), []
        for subject in (each for each in self.subjects if each.what in hits):
            what = subject.what
            if subject.needs_labels:
                given = rows[labelled], hits[what][has_own_label], of_labels
            else:
                given = rows, hits[what][is_own], weights
            track = tracks.get(what) or Track(Sums.starting(len(subject.events), rows[0] - 1))
            sums, crossings = track.sums.advanced(*given, self.bounds[what], self._thresholds[what])
            tracks[what] = replace(track, sums=sums)
            found += [(crossing, subject) for crossing in crossings]
        return Machine(tracks, likeness), found

    def status(self) -> dict[str, SubjectStatus]:
        """Of a single stream's subjects that need no labels."""
        seen, found = self.seen, {}
        tracks = seen.machines.get("", Machine({})).tracks
        for what in (subject.what for subject in self.subjects if not subject.needs_labels):
            track = tracks.get(what) or Track(Sums.starting(1))
            evidence = float((track.sums.levels / self._thresholds[what]).max())
            found[what] = SubjectStatus(track.alarms, self._lasts(track, seen.rows), evidence)
        return found

    def _lasts(self, track: Track, row: int) -> bool:
        if (episode := track.episode) is None:
            return False
        patience = _PATIENCE * episode.pace + _LEAST_PATIENCE * self.sensitivity.every
        return row - episode.alarm.until <= patience

    def _crossed(
        self,
        track: Track,
        crossing: Crossing,
        worded: Callable[[Alarm | None], Alarm],
        kept: list[Alarm],
    ) -> tuple[Track, Alarm, bool]:
        """The track after it, its alarm, and whether to tell of that. It updates `kept`."""
        row, pace, episode = crossing.row, crossing.row - crossing.since + 1, track.episode
        if episode is None or not self._lasts(track, crossing.since):
            kept.append(alarm := worded(None))
            episode = Episode(alarm=alarm, pace=pace, told_at=row)
            return replace(track, alarms=track.alarms + 1, episode=episode), alarm, True
        first, longer = episode.alarm, replace(episode.alarm, until=row)
        if first in kept:
            kept[kept.index(first)] = longer
        is_due = row - first.since >= _REMINDER * (episode.told_at - first.since) + _LEAST_REMINDER
        told_at = row if is_due else episode.told_at
        episode = Episode(alarm=longer, pace=max(pace, episode.pace), told_at=told_at)
        return replace(track, episode=episode), worded(first), is_due


def _alarm(
    subject: Subject, crossing: Crossing, machine: str, time: str | None, first: Alarm | None
) -> Alarm:
    event, where = subject.events[crossing.event], f" on {show(machine)}" * bool(machine)
    share, hits = crossing.hits / crossing.trials, f"{round(crossing.hits, 1):,.10g}"
    rows = f"{crossing.trials:,} {event.among} ({share_text(share)})"
    told = f": since about row {crossing.since:,}, {hits} of"
    if first:
        told = f", as since about row {first.since:,}: {hits} of the last"
    return Alarm(
        row=crossing.row,
        since=first.since if first else crossing.since,
        what=subject.what,
        message=f"{event.moved}{where}{told} {rows} {event.happened}, {event.against}.",
        observed=round(share, 6),
        expected=round(event.condition.expected, 6),
        until=crossing.row,
        repeat=first is not None,
        machine=machine or None,
        time=time,
    )


def _with_room_for(seen: Seen, rows: int) -> Seen:
    while rows > STRETCHES * seen.stretch_rows:
        pairs = {what: each[:, ::2] + each[:, 1::2] for what, each in seen.histories.items()}
        histories = {what: np.hstack([each, np.zeros_like(each)]) for what, each in pairs.items()}
        seen = replace(seen, histories=histories, stretch_rows=2 * seen.stretch_rows)
    return seen
