"""Recordings as rows: a table with a sample a line, or a long sound file, cut into windows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from edgeuq.errors import OptionError, RowError, warn
from edgeuq.modalities.audio.clips import Clip, read_stream
from edgeuq.modalities.files import walk
from edgeuq.modalities.tabular.reader import NumberReader
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.columns import fold, usual_columns
from edgeuq.tables.conversion import table_chunks
from edgeuq.tables.numbers import as_number
from edgeuq.tables.reader import RowReader
from edgeuq.tables.sources import open_table, stated_format
from edgeuq.tables.table import show, show_all
from edgeuq.tables.times import as_seconds, time_column
from edgeuq.tables.windows import MOMENT, LeftOut, Samples, Slider, Window, Windows, part_of

TIME, LABEL = "@time", "@label"  # among the cells of samples
_HOPS_A_WINDOW = 4  # unless a hop is given


def is_recording(reader: RowReader, form: str | None, options: ReadOptions) -> bool:
    """A NumPy file always holds whole windows."""
    if options.hop is not None and reader.window is None:
        raise OptionError(
            f"{option('--hop')} slides a window over a recording, and this model takes no window "
            "of samples or of sound. Leave it out."
        )
    return form != "npy" and bool(options.hop or (reader.window and reader.window.channels))


class Cutter:
    """From the samples of one recording after another to rows, numbered throughout."""

    def __init__(self, reader: RowReader, hop: float | None) -> None:
        if (window := reader.window) is None:
            raise OptionError("This model takes no window of samples or of sound. Use `score`.")
        self.window: Window = window
        self._shape = reader.shape if isinstance(reader, NumberReader) else ()
        samples = window.length // _HOPS_A_WINDOW or 1 if hop is None else hop * (window.rate or 1)
        if round(samples) < 1 or (not window.rate and samples % 1):
            raise OptionError(
                f"{option('--hop', hop)} is not a whole number of samples. Round it up."
            )
        self._hop, self.left_out = round(samples), LeftOut()
        self.first_fault, self._recording, self._rows = "", -1, 0
        self._slider: Slider | None = None

    def begin(self) -> None:
        if self._slider:
            self._slider.finish()
        self._slider = Slider(self.window.length, self._hop, self.left_out)
        self._recording += 1

    def add(self, samples: Samples) -> Iterator[Rows]:
        assert self._slider is not None
        return map(self._as_rows, self._slider.add(samples))

    def _as_rows(self, found: Windows) -> Rows:
        window, count, cells = self.window, len(found.ends), dict(found.last)
        labels, moments = cells.pop(LABEL, None), np.zeros(count, MOMENT)
        start, end, step = found.ends + 1 - window.length, found.ends, 1.0
        if window.rate:
            start, end, step = (start - 1) / window.rate, end / window.rate, 1 / window.rate
        spans = {"start": start.tolist(), "end": end.tolist()}
        if found.seconds is not None:
            spans = {"start": found.first[TIME], "end": cells.pop(TIME)}
            end, step = found.seconds, (self._slider and self._slider.step) or 1.0
        moments["recording"], moments["at"], moments["hop"] = self._recording, end, step * self._hop
        moments["is_timed"] = bool(window.rate) or found.seconds is not None
        inputs: Any = found.values if window.is_time_first else found.values.transpose(0, 2, 1)
        if window.rate:
            inputs = [Clip(each[:, 0], window.rate) for each in found.values]
        else:
            inputs = inputs.reshape(count, *self._shape)
        self._rows += count
        numbers = np.arange(self._rows - count, self._rows) + 1
        kept = {f"input_{name}" if name in spans else name: own for name, own in cells.items()}
        return Rows(numbers, inputs, labels, kept | spans, moments=moments)

    def finish(self, name: str) -> None:
        self.begin()
        own = self.left_out
        breaks = [f"{own.bad_samples:,} bad sample{'s' * (own.bad_samples > 1)}"] * bool(
            own.bad_samples
        )
        breaks += [f"{own.gaps:,} gap{'s' * (own.gaps > 1)} in time"] * bool(own.gaps)
        told = f"No window spans the {' or the '.join(breaks)} in {name}. " * bool(breaks)
        if own.short:
            told += f"Left out {own.short:,} samples, in stretches shorter than the window of "
            told += f"{self.window.length:,}. "
        told += self.first_fault
        if not self._rows:
            raise RowError(
                f"There is no whole window in {name}. {told or 'Give a recording.'}".strip()
            )
        if told:
            warn(told.strip())


def sample_reader(window: Window) -> NumberReader:
    return NumberReader((window.width,), window.channels)


def as_samples(
    rows: Rows, width: int, time: str | None, cells: Mapping[str, Sequence[Any]]
) -> Samples:
    """`rows` are of one sample each, with the bad ones skipped. `cells` cover those too."""
    values = np.full((len(good := rows.is_good), width), np.nan)
    values[good] = np.reshape(rows.inputs, (len(rows), width))
    own = {TIME if name == time else name: each for name, each in cells.items()}
    if rows.labels is not None:
        labels = np.full(len(good), "", object)
        labels[good] = rows.labels
        own[LABEL] = labels.tolist()
    if time is None:
        return Samples(values, None, own)
    if np.isnan(seconds := as_seconds(own[TIME], time))[good].all() and good.sum() > 1:
        first = own[TIME][int(good.argmax())]
        raise RowError(
            f"The time {show(first)} in column {show(time)} is neither a number "
            "nor written as 2026-03-09 10:14:33, and so may be ambiguous. Write it so, or name "
            f"another column with {option('--time-column')}."
        )
    own[TIME] = [_as_written(cell) for cell in own[TIME]]
    return Samples(values, seconds, own)


def _as_written(time: Any) -> Any:
    """A number stays one, though CSV holds it as text."""
    number = as_number(text := str(time).strip())
    return text if number is None else int(text) if text.isdecimal() else number


def table_windows(
    source: Path | None,
    reader: RowReader,
    options: ReadOptions,
    labelled: bool,
    several: Sequence[str],
) -> Iterator[Rows]:
    """Of a file, a pipe, or every file in a folder."""
    cutter, unlabelled = Cutter(reader, options.hop), list[str]()
    files: Mapping[str, Path | None] = {"": source}
    if source and source.is_dir():
        files = {p.relative_to(source).as_posix(): p for p in walk(source, frozenset())}
        if others := [name for name, path in files.items() if not stated_format(path, options, {})]:
            warn(f"Left out of {source}, for want of a table's suffix: {show_all(others, 3)}.")
        files = {name: path for name, path in files.items() if name not in others}
    found_labels = False
    for name, path in files.items():
        try:
            for rows in _of_table(path, name, cutter, options, labelled, several):
                found_labels |= rows.labels is not None
                unlabelled += [name] * (rows.labels is None and name not in unlabelled[-1:])
                yield rows
        except RowError as error:
            raise RowError(f"In {name}: {error}" if name else str(error), error.row) from error
    if labelled and found_labels and unlabelled:
        warn(f"Left out of {source}, for want of labels: {show_all(unlabelled, 3)}.")
    cutter.finish(str(source or "standard input"))


def _of_table(
    path: Path | None,
    name: str,
    cutter: Cutter,
    options: ReadOptions,
    labelled: bool,
    several: Sequence[str],
) -> Iterator[Rows]:
    window, reading = cutter.window, replace(options, hop=None, on_error="skip")
    reader = sample_reader(window)
    with open_table(path, stated_format(path, options, {}), reader, reading) as table:
        if table is None:
            return
        names = table.names or [str(number) for number in range(1, table.width + 1)]
        time = time_column(names, options.time_column, window.channels)
        if name and options.label_column and not usual_columns(names, {fold(options.label_column)}):
            reading = replace(reading, label_column=None)  # others in the folder may have it
        reading = replace(reading, keep=(*options.keep, *([time] if time else [])))
        cutter.begin()
        latest: list[Any] = []  # the group of the last sample
        for chunk in table_chunks(table, reader, reading, labelled, Path(), several):
            if chunk.errors and not cutter.first_fault:
                cutter.first_fault = f"In {name}: " * bool(name) + chunk.errors[min(chunk.errors)]
            count = len(chunk) + len(chunk.errors)
            cells = ({"file": [name] * count} if name else {}) | chunk.kept
            samples = as_samples(chunk, window.width, time, cells)
            groups = list(chunk.kept.get(options.group_column or "", ()))
            changes = [
                at
                for at, (a, b) in enumerate(
                    zip([*(latest or groups[:1]), *groups], groups, strict=False)
                )
                if a != b
            ]
            for turn, (start, end) in enumerate(pairwise([0, *changes, count])):
                if turn:
                    cutter.begin()
                for rows in cutter.add(part_of(samples, slice(start, end))):
                    yield replace(rows, fraction_read=None if name else chunk.fraction_read)
            latest = groups[-1:]


def sound_windows(
    chunks: Iterator[Rows], reader: RowReader, options: ReadOptions, name: str
) -> Iterator[Rows]:
    """`chunks` list the files. Each window has its file's label and kept cells."""
    cutter = Cutter(reader, options.hop)
    for chunk in chunks:
        for why in chunk.errors.values():
            warn(f"Left out a recording. {why}")
        for at, place in enumerate(np.flatnonzero(chunk.is_good).tolist()):
            try:
                for rows in _of_sound(chunk.inputs[at], cutter):
                    kept = {
                        f"input_{n}" if n in rows.kept else n: [cells[place]] * len(rows)
                        for n, cells in chunk.kept.items()
                    }
                    labels = chunk.labels and [chunk.labels[at]] * len(rows)
                    yield replace(rows, labels=labels, kept=kept | rows.kept)
            except RowError as error:
                if options.on_error == "stop":
                    raise
                warn(f"Left out the rest of a recording. {error}")
    cutter.finish(name)


def _of_sound(file: Any, cutter: Cutter) -> Iterator[Rows]:
    """A file that is shorter than the window is one row, as it is without a hop."""
    length, rate, count = cutter.window.length, cutter.window.rate, 0
    assert rate is not None
    cutter.begin()
    for block in read_stream(file, rate):
        count += len(block)
        yield from cutter.add(Samples(block[:, None]))
    if 0 < count < length:
        for rows in cutter.add(Samples(np.zeros((length - count, 1), np.float32))):
            yield replace(rows, inputs=[Clip(rows.inputs[0].samples[:count], rate)])
