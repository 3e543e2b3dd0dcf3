"""The monitor as Python calls it: results go in, and alarms come out."""

import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain, compress, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.atomic import refuse_to_overwrite
from edgeuq.bundle import BundlePath, open_bundle
from edgeuq.errors import EdgeuqError, OptionError, RowError, holding_warnings, warn
from edgeuq.limits import FALSE_ALARM_EVERY
from edgeuq.monitor import timeline, verdicts
from edgeuq.monitor.fields import ResultReader, check_names, is_blank, is_error, misfit
from edgeuq.monitor.logs import FilePath, Record, as_paths, read_results
from edgeuq.monitor.rotation import read_unread
from edgeuq.monitor.saving import read_state, restore, state_of, summary_of
from edgeuq.monitor.state import (
    Alarm,
    Bookmark,
    Measured,
    StreamSummary,
    saving_meanwhile,
    sole_monitor,
    write_document,
)
from edgeuq.monitor.watch import (
    NewResults,
    Seen,
    Sensitivity,
    Watch,
)
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.policy import rules_for, settled_options
from edgeuq.scoring.job import Job
from edgeuq.spelling import option
from edgeuq.tables.table import BLOCK_ROWS, show, show_all
from edgeuq.uncertainty.options import options_in
from edgeuq.uncertainty.scores import Scores

_VALUES_AT_ONCE = 2**20
MOST_MACHINES, _MOST_UNKNOWN = 1000, 20
_PATIENCE_FOR_LABELS = 10_000  # rows


class Monitor:
    """Compares results with the reference that `calibrate` stored. It opens no model.

    It takes the policy from the results, else from `options`, which are the keywords that `score`
    was given, and from the bundle. `label_column` names a field that holds the true label of a
    random sample of the rows, and `group_column` one that tells a fleet's machines apart. It
    carries on from `state` if that file exists; `save` and `follow` write that, and a summary to
    `output`.
    """

    def __init__(
        self,
        bundle: BundlePath = None,
        *,
        false_alarm_every: int = FALSE_ALARM_EVERY,
        every: int = 1,
        label_column: str | None = None,
        group_column: str | None = None,
        state: FilePath | None = None,
        output: FilePath | None = None,
        **options: Any,
    ) -> None:
        sensitivity, self._asked = Sensitivity(false_alarm_every, every), Job.of(options).asked
        self._bundle = opened = open_bundle(bundle)
        sampling = settled_options(opened.manifest, self._asked).sampling
        fitted_parts.require_reference(opened, sampling)  # before any word on raw results
        self._saving = threading.RLock()
        self._use(Watch(rules_for(opened, self._asked), sensitivity))
        if label_column is not None:
            self._check_promises(option("--label-column"))
        self._label_column, self._group_column = (
            f"input_{name}"
            if name in ("row", "error", *self._template)
            else name  # as `score` does
            for name in (label_column, group_column)
        )
        self._expects_labels = label_column is not None
        self._state, self._output = (None if p is None else Path(p) for p in (state, output))
        for path in (self._state, self._output):
            refuse_to_overwrite(path, *opened.places)
        if self._state and self._output and self._state.resolve() == self._output.resolve():
            raise OptionError(f"{option('--state')} and {option('-o')} need a file each.")
        self._measured: tuple[Measured, ...] = ()
        self._unknown_in_sheets: Counter[str] = Counter()
        self._saved: Seen | None = None
        self._unchanged: Seen | None = self._watch.seen  # as it was made or loaded
        self._load()

    @property
    def rows(self) -> int:
        """How many results the stream has had, in earlier runs too."""
        return self._watch.seen.rows

    def update(
        self, results: Scores | Record | Iterable[Record], labels: Sequence[Any] | None = None
    ) -> list[Alarm]:
        """Take the stream's next results, and give the alarms that they raise.

        They are `Scores`, or dicts as `score` writes them. `labels` has one for each, or None
        where it is not known, and stands in for `label_column`.
        """
        if isinstance(results, Scores):
            rules = self._watch.rules
            if results.calibrated != rules.calibrated and not rules.origin:
                finding = "is calibrated" if results.calibrated else "is not calibrated"
                raise misfit(self.rows + 1, finding, ("--raw", "--method"))
            results = results.records()
        elif isinstance(results, Mapping):
            results = [results]
        elif isinstance(results, str | os.PathLike):
            raise OptionError("`update` takes results. To read a file of them, call `follow`.")
        if labels is None:
            remaining, alarms = iter(results), []
            while block := list(islice(remaining, self._block_rows)):
                alarms += self._take(block)
            return alarms
        self._check_promises("`labels`")
        records, labels = list(results), list(labels)
        if len(labels) != len(records):
            raise RowError(
                f"There are {len(labels):,} labels for {len(records):,} results. Give one for "
                "each, or None where it is not known."
            )
        return self._take(records, labels)

    def follow(
        self, results: FilePath | Sequence[FilePath] | None = None, *, encoding: str = "utf-8"
    ) -> Iterator[Alarm]:
        """Read files of results, else standard input, and yield each alarm as it is raised.

        With a `state`, a file that was read before is taken up where that run ended.
        """
        paths = as_paths(results)
        for written in (self._state, self._output):
            refuse_to_overwrite(written, *paths)
        if paths and all(map(Path.is_file, paths)):
            self._check_label_column(paths, encoding)
        with ExitStack() as stack:
            if self._state:
                stack.enter_context(sole_monitor(self._state))
                self._load()  # another run may have ended since
            if self._state or self._output:
                stack.enter_context(saving_meanwhile(self.save))
            before, has_told = self._watch.seen, False
            blocks: Iterator[tuple[list[Record], tuple[Bookmark, ...]]] = (
                read_unread(
                    paths, encoding, before.bookmarks, self._label_column or "", bool(self._state)
                )
                if paths
                else ((block, before.bookmarks) for block in read_results(None, encoding))
            )
            for block, bookmarks in blocks:
                if alarms := self._take(block, None, bookmarks if self._state else None):
                    has_told = True
                    yield from alarms
                    with suppress(EdgeuqError):  # a full disk must not end the watch
                        self.save()
            seen = self._watch.seen
            if not has_told and seen.untold and seen.untold is not before.untold:
                yield seen.untold  # no run through a lasting change may end in silence
            self._warn_if_unlabelled(1)
            self._explain_unwatched(before, seen)

    def measure(
        self,
        logs: FilePath | Sequence[FilePath],
        labels: FilePath | Sequence[FilePath],
        *,
        encoding: str = "utf-8",
    ) -> tuple[Measured, ...]:
        """Judge each promise by the sheets that `sample` drew from these logs, once filled in.

        `encoding` is that of the sheets. The verdicts become part of the summary.
        """
        if not as_paths(logs):
            raise OptionError(f"{option('--labels')} looks its rows up in log files. Name them.")
        for written in (self._state, self._output):
            refuse_to_overwrite(written, *as_paths(labels))
        found = verdicts.measure(self._watch, as_paths(logs), as_paths(labels), encoding)
        self._measured, self._unknown_in_sheets, self._saved = (*found, None)
        return self._measured

    def summary(self) -> StreamSummary:
        """The stream so far, which `report` draws."""
        summary = summary_of(self._watch, self._watch.seen)
        unknown = Counter(summary.unknown_labels) + self._unknown_in_sheets
        commonest = dict(unknown.most_common(_MOST_UNKNOWN))
        return replace(summary, measured=self._measured, unknown_labels=commonest)

    def save(self) -> None:
        """Write `state` and `output`, each whole or not at all."""
        with self._saving:
            if (seen := self._watch.seen) is self._saved:
                return
            if self._state:
                write_document(self._state, state_of(self._watch, seen))
            if self._output:
                write_document(self._output, self.summary())
            self._saved = seen

    @property
    def _block_rows(self) -> int:
        return min(BLOCK_ROWS, max(1, _VALUES_AT_ONCE // self._watch.rules.head.output.width))

    def _use(self, watch: Watch) -> None:
        with self._saving:
            self._watch, self._template = watch, watch.rules.no_scores().fields()
        self._reader = ResultReader(self._template, self._bundle.manifest)

    def _adopt(self, policy: str) -> None:
        if policy == (earlier := self._watch).rules.stamp["policy"]:
            return
        stated = Job.of(options_in(policy)).asked
        rules = rules_for(self._bundle, {**stated, **self._asked, "policy": False})
        if rules.stamp["policy"] != policy:
            raise OptionError(
                f"The results were given with {show(policy, 200)}, and not with these options. "
                "Leave the options out."
            )
        watch = Watch(rules, earlier.sensitivity)
        watch.take_over(earlier.seen, earlier.identity)
        self._use(watch)

    def _load(self) -> None:
        if self._state and self._state.exists() and self._watch.seen is self._unchanged:
            state = read_state(self._watch, self._state)
            if state.summary.policy and state.summary.version == self._bundle.version:
                with suppress(OptionError):  # the next results may fit the options
                    self._adopt(state.summary.policy)
            restore(self._watch, state, self._state)
            self._unchanged = self._watch.seen

    def _check_promises(self, given: str) -> None:
        if not any(subject.needs_labels for subject in self._watch.subjects):
            raise OptionError(
                f"{given} tests the promises of {option('--coverage')}, {option('--max-error')} "
                f"and {option('--max-miss')}. Add those that `score` was given, or leave it out."
            )

    def _check_label_column(self, paths: Sequence[Path], encoding: str) -> None:
        """Before any is counted: a misspelt name would test nothing, and use the results up."""
        if (name := self._label_column) is None:
            return
        first: Record = {}
        for path in paths:
            with holding_warnings(), closing(read_results(path, encoding)) as read:
                for record in chain.from_iterable(read):
                    if name in record:
                        return
                    first = first or record
        if first:
            raise _no_column("--label-column", name, first)

    def _warn_if_unlabelled(self, fewest_rows: int) -> None:
        """A stream cannot be searched ahead, and its labels may yet come."""
        seen = self._watch.seen
        if self._expects_labels and not seen.labelled and seen.watched >= fewest_rows:
            self._expects_labels = False
            warn(
                f"None of {seen.watched:,} results has a label in {show(self._label_column)}, so "
                f"no promise has been tested. Check {option('--label-column')}."
            )

    def _explain_unwatched(self, before: Seen, seen: Seen) -> None:
        others = seen.other_versions - before.other_versions
        if seen.watched > before.watched:
            return
        if others:
            warn(
                f"Nothing was watched, since {self._bundle.name} has the version "
                f"{self._bundle.version}, and another gave these results. Name that bundle."
            )
        elif seen.errors > before.errors:
            warn("Nothing was watched, since the results hold only errors.")

    def _label_of(self, record: Record) -> Any:
        """The name of any one of several targets stands for the columns of them all."""
        targets = self._bundle.manifest.targets
        if self._label_column not in targets:
            return record.get(self._label_column or "")
        cells = [record.get(name) for name in targets]
        return None if any(map(is_blank, cells)) else cells

    def _machines(self, records: Sequence[Record]) -> list[str]:
        if (name := self._group_column) is None:
            return []
        for record in (each for each in records if name not in each):
            raise _no_column("--group-column", name, record)
        names = ["" if is_blank(each[name]) else str(each[name]).strip() for each in records]
        if len({*names, *self._watch.seen.machines}) > MOST_MACHINES:
            raise RowError(
                f"{show(name)} names more than {MOST_MACHINES:,} machines. Name a coarser column "
                f"with {option('--group-column')}, or split the fleet."
            )
        return names

    def _take(
        self,
        records: Sequence[Record],
        labels: Sequence[Any] | None = None,
        bookmarks: tuple[Bookmark, ...] | None = None,
    ) -> list[Alarm]:
        """If any of them is refused, none is counted."""
        for row, record in enumerate(records, self.rows + 1):
            if not isinstance(record, Mapping):
                raise RowError(f"Row {row}: {show(record)} is not a result. Pass dicts.", row)
        if labels is None:
            labels = list(map(self._label_of, records)) if self._label_column else []
        with self._saving:
            watch, seen, alarms, end = self._watch, self._watch.seen, [], 0
            try:
                for stamp, run in groupby(records, _stamp_of):
                    own = slice(end, end := end + len(list(run)))
                    alarms += self._take_alike(stamp, records[own], labels[own])
                if bookmarks is not None:
                    self._watch.seen = replace(self._watch.seen, bookmarks=bookmarks)
            except BaseException:
                watch.seen = seen
                self._use(watch)
                raise
        self._warn_if_unlabelled(_PATIENCE_FOR_LABELS)
        return alarms

    def _take_alike(
        self, stamp: tuple[str, str] | None, records: Sequence[Record], labels: Sequence[Any]
    ) -> list[Alarm]:
        is_own = stamp is None or stamp[0] == self._bundle.version
        if stamp and is_own:
            self._adopt(stamp[1])
        seen, (rows, chosen) = self._watch.seen, self._watch.next_rows(len(records))
        failed = np.array([is_error(record) for record in records], bool)
        chosen &= ~failed & is_own
        results, rows = list(compress(records, chosen)), rows[chosen]
        check_names(results, rows, self._template, self._bundle.manifest.targets)
        fields = self._reader.fields(results, rows)
        labelled, truth, unknown = self._reader.truth(list(compress(labels, chosen)), rows)
        unknown_labels = Counter(seen.unknown_labels) + Counter(filter(None, unknown))
        times = list(map(timeline.time_of, results)) if stamp else []
        new = NewResults(
            len(records), rows, fields, labelled, truth, self._machines(results), times
        )
        changes: dict[str, Any] = {
            "errors": seen.errors + int(failed.sum()),
            "other_versions": seen.other_versions + len(records) * (not is_own),
            "unknown_labels": dict(unknown_labels.most_common(_MOST_UNKNOWN)),
        }
        if stamp:
            periods = timeline.with_results(seen.period_seconds, seen.periods, records)
            changes |= dict(zip(("period_seconds", "periods"), periods, strict=True))
            changes |= self._watch.rules.stamp
        return self._watch.observe(new, **changes)


def _stamp_of(record: Record) -> tuple[str, str] | None:
    """A kept column may have either name, but holds no method."""
    policy = record.get("policy")
    is_stated = isinstance(policy, str) and policy.startswith("method=") and "version" in record
    return (str(record["version"]), str(policy)) if is_stated else None


def _no_column(flag: str, name: str, record: Record) -> RowError:
    return RowError(
        f"{option(flag)} names {show(name)}, but the results have only {show_all(list(record))}. "
        f"Score them with {option('--keep', show(name))}."
    )
