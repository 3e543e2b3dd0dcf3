"""A recording that is scored while it is made."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from edgeuq.errors import OptionError, RowError
from edgeuq.modalities.audio.clips import as_floats, checked_samples
from edgeuq.modalities.recordings import Cutter, as_samples, sample_reader
from edgeuq.modalities.sources import with_bad_rows_skipped
from edgeuq.modalities.tabular.values import number_rows
from edgeuq.modalities.values import as_named
from edgeuq.runtime.events import EventFinder
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.stream import Scored, score_chunks
from edgeuq.tables import ReadOptions
from edgeuq.tables.results.lines import as_records
from edgeuq.tables.times import time_column
from edgeuq.tables.windows import Samples

_SKIPPING = ReadOptions(on_error="skip")


class Stream:
    """Made by `Predictor.stream`. It keeps the version it was made with, and serves one thread."""

    def __init__(self, plan: ScorePlan, hop: float | None, events: bool) -> None:
        self._plan, self._cutter = plan, Cutter(plan.engine.modality.reader, hop)
        self._events = EventFinder(plan, announces=True) if events else None
        self._is_timed: bool | None = None
        self._cutter.begin()

    def add(self, samples: Any, times: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        """Take the next samples, and give the results that are due, as `edgeuq score` writes them.

        `samples` is an array of [samples, channels], one sample, a data frame or dicts. Sound
        must be at the model's rate. `times` has each one's, unless a column holds them.
        """
        chunks = self._cutter.add(self._samples(samples, times))
        parts = score_chunks(self._plan, chunks, False, lambda rows, share: None)
        return self._records(map(self._events.add, parts) if self._events else parts)

    def finish(self) -> list[dict[str, Any]]:
        """End the recording: give any events that are still open, and warn of what was left out."""
        self._cutter.finish("the stream")
        return self._records([self._events.finish()] if self._events else [])

    def _samples(self, given: Any, times: Sequence[Any] | None) -> Samples:
        window = self._cutter.window
        if window.rate:
            if times is not None:
                raise OptionError("Sound is timed by its samples. Leave out `times`.")
            sound = np.atleast_1d(given)
            sound = as_floats(checked_samples(sound, 0)) if sound.size else np.zeros(0)
            return Samples((sound.mean(axis=1) if sound.ndim > 1 else sound)[:, None])
        name, named = None if times is None else "time", as_named(given, None)
        if times is None and named and (name := time_column(named.names, None, window.channels)):
            times = named.column(named.names.index(name))
        if not named and not np.size(given):
            given = np.zeros((0, window.width))
        rows = with_bad_rows_skipped(lambda: number_rows(given, sample_reader(window), _SKIPPING))
        cells = {name: list(np.atleast_1d(np.asarray(times)))} if name else {}
        if any(len(each) != len(rows) + len(rows.errors) for each in cells.values()):
            raise RowError("`times` needs one for each sample. Give that, or leave it out.")
        if self._is_timed not in (None, bool(name)):
            raise RowError("Only some of these samples have times. Give them for all, or for none.")
        self._is_timed = bool(name)
        return as_samples(rows, window.width, name, cells)

    def _records(self, parts: Iterable[Scored]) -> list[dict[str, Any]]:
        plan, records = self._plan, []
        for part in parts:
            rows, kept = part.chunk.numbers.tolist(), part.chunk.kept
            found = as_records(
                rows, part.fields, plan.bundle.manifest.labels, plan.options.top_classes
            )
            for at, record in enumerate(found):
                cells = {name: own[at] for name, own in kept.items()}
                records.append({"row": rows[at], **cells, **record, **plan.origin})
        return records
