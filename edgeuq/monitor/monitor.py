"""The monitor as Python calls it: results go in, and alarms come out."""

import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, compress, islice
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.atomic import refuse_to_overwrite
from edgeuq.bundle import BundlePath, open_bundle
from edgeuq.errors import OptionError, RowError, holding_warnings, warn
from edgeuq.limits import FALSE_ALARM_EVERY
from edgeuq.monitor import agreement
from edgeuq.monitor.logs import Record, ResultReader, is_blank, is_error, read_results, read_unread
from edgeuq.monitor.state import (
    Alarm,
    Bookmark,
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
    restored,
    state_of,
    summary_of,
)
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.policy import flags_of, rules_for, settled_options
from edgeuq.scoring.job import Job
from edgeuq.spelling import option
from edgeuq.tables.table import BLOCK_ROWS, show, show_all
from edgeuq.uncertainty.scores import Scores

FilePath = str | os.PathLike[str]

_VALUES_AT_ONCE = 2**20
_MOST_BOOKMARKS = 100
_PATIENCE_FOR_LABELS = 10_000  # rows


class Monitor:
    """Compares results with the reference that `calibrate` stored. It opens no model.

    `options` are the keywords that `score` was given. `label_column` names a field that holds
    the true label of a random sample of the rows. It carries on from `state` if that file
    exists; `save` and `follow` write that, and a summary to `output`.
    """

    def __init__(
        self,
        bundle: BundlePath = None,
        *,
        false_alarm_every: int = FALSE_ALARM_EVERY,
        every: int = 1,
        label_column: str | None = None,
        state: FilePath | None = None,
        output: FilePath | None = None,
        **options: Any,
    ) -> None:
        sensitivity, asked = Sensitivity(false_alarm_every, every), Job.of(options).asked
        opened = open_bundle(bundle)
        sampling = settled_options(opened.manifest, asked).sampling
        fitted_parts.require_reference(opened, sampling)  # before any word on raw results
        self._rules = rules_for(opened, asked)
        self._watch = Watch(self._rules, sensitivity)
        self._template = self._rules.no_scores().fields()
        self._reader = ResultReader(self._template, opened.manifest)
        if label_column is not None:
            self._check_promises(option("--label-column"))
            if label_column in ("row", "error", *self._template):  # as `score` renames it
                label_column = f"input_{label_column}"
        self._label_column, self._expects_labels = label_column, label_column is not None
        self._state, self._output = (None if p is None else Path(p) for p in (state, output))
        for path in (self._state, self._output):
            refuse_to_overwrite(path, *opened.places)
        if self._state and self._output and self._state.resolve() == self._output.resolve():
            raise OptionError(f"{option('--state')} and {option('-o')} need a file each.")
        self._saving = threading.Lock()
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
            if results.calibrated != self._rules.calibrated:
                finding = "is calibrated" if results.calibrated else "is not calibrated"
                raise agreement.misfit(self.rows + 1, finding, ("--raw", "--method"))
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
        self, results: FilePath | None = None, *, encoding: str = "utf-8"
    ) -> Iterator[Alarm]:
        """Read a file of results, else standard input, and yield each alarm as it is raised.

        With a `state`, a file that was read before is taken up where that run ended.
        """
        path = None if results is None else Path(results)
        for written in (self._state, self._output):
            refuse_to_overwrite(written, path)
        if path and path.is_file():
            self._check_label_column(path, encoding)
        with ExitStack() as stack:
            if self._state:
                stack.enter_context(sole_monitor(self._state))
                self._load()  # another run may have ended since
            if self._state or self._output:
                stack.enter_context(saving_meanwhile(self.save))
            before, has_told = self._watch.seen, False
            for block, bookmarks in self._blocks(path, encoding):
                if alarms := self._take(block, None, bookmarks):
                    has_told = True
                    yield from alarms
                    self.save()
            seen = self._watch.seen
            if not has_told and seen.untold and seen.untold is not before.untold:
                yield seen.untold  # no run through a lasting change may end in silence
            self._warn_if_unlabelled(1)
            if seen.errors > before.errors and seen.watched == before.watched:
                warn("Nothing was watched, since the results hold only errors.")

    def summary(self) -> StreamSummary:
        """The stream so far, which `report` draws."""
        return self._summary(self._watch.seen)

    def save(self) -> None:
        """Write `state` and `output`, each whole or not at all."""
        with self._saving:
            if (seen := self._watch.seen) is self._saved:
                return
            summary = self._summary(seen)
            if self._state:
                write_document(self._state, state_of(self._watch, seen, summary))
            if self._output:
                write_document(self._output, summary)
            self._saved = seen

    @property
    def _block_rows(self) -> int:
        return min(BLOCK_ROWS, max(1, _VALUES_AT_ONCE // self._rules.head.output.width))

    def _load(self) -> None:
        if self._state and self._state.exists() and self._watch.seen is self._unchanged:
            self._watch.seen = self._unchanged = restored(self._watch, self._state)

    def _summary(self, seen: Seen) -> StreamSummary:
        return summary_of(self._watch, seen, self._rules.bundle.name, flags_of(self._rules))

    def _check_promises(self, given: str) -> None:
        if not any(subject.needs_labels for subject in self._watch.subjects):
            raise OptionError(
                f"{given} tests the promises of {option('--coverage')}, {option('--max-error')} "
                f"and {option('--max-miss')}. Add those that `score` was given, or leave it out."
            )

    def _blocks(
        self, path: Path | None, encoding: str
    ) -> Iterator[tuple[list[Record], tuple[Bookmark, ...]]]:
        if path is None or not self._state or not path.is_file():
            yield from ((block, ()) for block in read_results(path, encoding))
            return
        # A file that was read without its labels still has those to give.
        name = f"{path.resolve()} {self._label_column or ''}".strip()
        known = {mark.name: mark for mark in self._watch.seen.bookmarks}
        earlier = known.pop(name, None)
        others = tuple(known.values())[1 - _MOST_BOOKMARKS :]
        for block, mark in read_unread(path, encoding, name, earlier):
            yield block, (*others, mark)

    def _check_label_column(self, path: Path, encoding: str) -> None:
        """Before any is counted: a misspelt name would test nothing, and use the results up."""
        if (name := self._label_column) is None:
            return
        first: Record = {}
        with (
            holding_warnings(),
            closing(read_results(path, encoding)) as read,
        ):
            for record in chain.from_iterable(read):
                if name in record:
                    return
                first = first or record
        if first:
            raise RowError(
                f"{option('--label-column')} names {show(name)}, but the results have only "
                f"{show_all(list(first))}. Score them with {option('--keep', show(name))}."
            )

    def _warn_if_unlabelled(self, fewest_rows: int) -> None:
        """A stream cannot be searched ahead, and its labels may yet come."""
        seen = self._watch.seen
        if self._expects_labels and not seen.labelled and seen.watched >= fewest_rows:
            self._expects_labels = False
            warn(
                f"None of {seen.watched:,} results has a label in {show(self._label_column)}, so "
                f"no promise has been tested. Check {option('--label-column')}."
            )

    def _label_of(self, record: Record) -> Any:
        """The name of any one of several targets stands for the columns of them all."""
        targets = self._rules.bundle.manifest.targets
        if self._label_column not in targets:
            return record.get(self._label_column or "")
        cells = [record.get(name) for name in targets]
        return None if any(map(is_blank, cells)) else cells

    def _take(
        self,
        records: Sequence[Record],
        labels: Sequence[Any] | None = None,
        bookmarks: tuple[Bookmark, ...] = (),
    ) -> list[Alarm]:
        """If any of them is refused, none is counted."""
        rows, chosen = self._watch.next_rows(len(records))
        for record, row in zip(records, rows.tolist(), strict=True):
            if not isinstance(record, Mapping):
                raise RowError(f"Row {row}: {show(record)} is not a result. Pass dicts.", row)
        if labels is None:
            labels = list(map(self._label_of, records)) if self._label_column else []
        failed = np.array([is_error(record) for record in records], bool)
        chosen &= ~failed
        results, rows = list(compress(records, chosen)), rows[chosen]
        agreement.check_names(results, rows, self._template, self._rules.bundle.manifest.targets)
        fields = self._reader.fields(results, rows)
        agreement.check_values(fields, rows, self._rules)
        labelled, truth = self._reader.truth(list(compress(labels, chosen)), rows)
        new = NewResults(len(records), int(failed.sum()), rows, fields, labelled, truth)
        alarms = self._watch.observe(new, bookmarks)
        self._warn_if_unlabelled(_PATIENCE_FOR_LABELS)
        return alarms
