"""From filled sheets and the logs that they were drawn from, to a verdict on each promise."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Manifest
from edgeuq.errors import RowError, warn
from edgeuq.modalities.text.reader import TextReader
from edgeuq.monitor import tasks
from edgeuq.monitor.betting import Draws
from edgeuq.monitor.fields import ResultReader, is_blank
from edgeuq.monitor.logs import Record
from edgeuq.monitor.promises import Promise, promises_in
from edgeuq.monitor.rotation import read_unread
from edgeuq.monitor.state import Measured
from edgeuq.monitor.timeline import seconds_of, time_of
from edgeuq.monitor.watch import Watch
from edgeuq.tables import ReadOptions
from edgeuq.tables.labels import match_labels
from edgeuq.tables.numbers import label_of_table
from edgeuq.tables.sheets import (
    DRAW,
    ID,
    LABEL,
    Draw,
    cells_of,
    drawn_rows,
    has_sheets_columns,
    hash_of,
    id_hash,
)
from edgeuq.tables.sources import open_table, stated_format
from edgeuq.tables.table import show
from edgeuq.uncertainty.evidence import CONFIDENCE, as_percent, rounded_up


class _Labelled(NamedTuple):
    draw: Draw
    id: str
    truth: Array
    unknown: str


def time_hash(record: Record) -> int:
    return int.from_bytes(hash_of((record.get("time"), record.get("row")), 2), "little")


def measure(
    watch: Watch, logs: Sequence[Path], sheets: Sequence[Path], encoding: str
) -> tuple[tuple[Measured, ...], Counter[str]]:
    """With the labels that the model lacks."""
    manifest, labelled = watch.rules.bundle.manifest, dict[Draw, _Labelled]()
    for path in sheets:
        try:
            labelled |= {each.draw: each for each in _read_sheet(path, manifest, encoding)}
        except RowError as error:
            raise RowError(f"In {path}: {error}", error.row) from error
        except OSError as error:
            raise RowError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not labelled:
        raise RowError(f"No row that was drawn has a label yet. Fill in the column `{LABEL}`.")
    for sheet, count in Counter(draw.sheet for draw in labelled).items():
        if count < (drawn := next(each.drawn for each in labelled if each.sheet == sheet)):
            warn(
                f"{drawn - count:,} of {drawn:,} drawn rows have no label. The rates hold only if "
                "those were not left for being hard."
            )
    by_stamp = defaultdict(list)
    for draw, record in _results(logs, labelled).items():
        by_stamp[str(record.get("version")), str(record.get("policy"))].append(
            (labelled[draw], record)
        )
    measured = [each for stamp, own in by_stamp.items() for each in _of_version(watch, *stamp, own)]
    if not measured:
        warn("These results were given without a limit, so there is no promise to measure.")
    unknown = Counter(each.unknown for each in labelled.values() if each.unknown)
    return tuple(sorted(measured, key=lambda each: -each.end)), unknown


def _read_sheet(path: Path, manifest: Manifest, encoding: str) -> Iterator[_Labelled]:
    reading = ReadOptions(text_column=DRAW, encoding=encoding)
    with open_table(path, stated_format(path, reading, {}), TextReader(), reading) as table:
        cells = cells_of(table) if table and has_sheets_columns(table) else {}
    if table is None or not (columns := {*(manifest.targets or [LABEL])}) <= cells.keys():
        raise RowError(
            f"it lacks the columns `{ID}`, `{LABEL}` and `{DRAW}`, which show that its rows are a "
            "random sample. Draw a sheet with `edgeuq sample`, and keep its columns."
        )

    def label(*own: Any) -> Any:
        texts = [None if c is None else label_of_table(str(c).strip(), table) or None for c in own]
        return texts[0] if len(columns) == 1 else None if any(map(is_blank, texts)) else texts

    given = list(map(label, *(cells[name] for name in manifest.targets or [LABEL])))
    places, truth, unknown = ResultReader({}, manifest).truth(given, np.arange(len(given)) + 1)
    draws = drawn_rows(cells, np.isin(np.arange(len(given)), places).tolist())
    for at, its_truth, name in zip(places.tolist(), truth, unknown, strict=True):
        if at in draws:
            yield _Labelled(draws[at], str(cells[ID][at]), its_truth, name)


def _results(logs: Sequence[Path], labelled: Mapping[Draw, _Labelled]) -> dict[Draw, Record]:
    wanted, found = defaultdict(list), dict[Draw, Record]()
    for draw in labelled:
        wanted[draw.id_hash].append(draw)
    for block, _ in read_unread(logs, "utf-8", (), "", False):
        for record in block:
            for draw in wanted.get(id_hash(record.get(ID)), ()):
                if draw not in found or draw.time_hash == time_hash(record):
                    found[draw] = record
    if missing := [each.id for draw, each in labelled.items() if draw not in found]:
        raise RowError(
            f"{len(missing):,} of the labelled rows are not in these logs, such as "
            f"{show(missing[0])}. Name every log that they were drawn from, rotated ones too."
        )
    return found


def _of_version(
    watch: Watch, version: str, policy: str, rows: Sequence[tuple[_Labelled, Record]]
) -> Iterator[Measured]:
    manifest, records = watch.rules.bundle.manifest, [record for _, record in rows]
    prediction = watch.rules.no_scores().prediction
    template = {"prediction": prediction, "lower": prediction, "upper": prediction}
    template |= {"defer": np.zeros(0, bool), "set": np.zeros((0, len(manifest.labels)), bool)}
    reader = ResultReader({n: e for n, e in template.items() if n in records[0]}, manifest)
    fields = reader.fields(records, np.arange(len(rows)) + 1)
    truth, times = np.array([each.truth for each, _ in rows]), seconds_of(map(time_of, records))
    weights, heaviest, of_accepted = np.array([each.draw[-3:] for each, _ in rows]).T
    for promise in promises_in(policy):
        limit = promise.limit
        # Coverage holds on average over calibration files, so this one's may be a bit lower.
        if promise.what == "coverage" and watch.rules.stamp == {
            "version": version,
            "policy": policy,
        }:
            limit = float(watch.bounds["coverage"].min())
        hits = _hits(promise, manifest, fields, truth)[:, 0]
        has, of_hits = ~np.isnan(hits), of_accepted if promise.is_of_accepted else heaviest
        draws = Draws(hits[has], (weights / heaviest)[has], (of_hits / heaviest)[has])
        low, high = draws.interval()
        verdict: Literal["holds", "broken", "open"] = (
            "holds" if high <= limit else "broken" if low > limit else "open"
        )
        more = draws.times_to_settle(limit) if verdict == "open" else 1
        yield Measured(
            version=version,
            what=promise.what,
            name=promise.name,
            limit=limit,
            labels=len(rows),
            rate=float(np.average(hits[has], weights=weights[has])) if has.any() else None,
            low=low,
            high=high,
            verdict=verdict,
            more_labels=more and round(rounded_up(np.ceil((more - 1) * len(rows)))),  # type: ignore[arg-type]
            start=float(np.nan_to_num(min(times))),
            end=float(np.nan_to_num(max(times))),
        )


def _hits(promise: Promise, manifest: Manifest, fields: tasks.Fields, truth: Array) -> Array:
    if promise.what == "max-error":
        return tasks.wrong(manifest, fields, truth)
    if promise.what == "coverage":
        return tasks.uncovered(manifest, False, promise.is_of_accepted, fields, truth)
    labels = match_labels([promise.label], np.ones(1), manifest.labels)
    return tasks.missed(manifest, labels.tolist(), fields, truth)


def verdict_text(found: Measured) -> str:
    if found.verdict != "open":
        return "The promise holds." if found.verdict == "holds" else "The promise is broken."
    if found.more_labels is None:
        return "Far more labels are needed."
    return f"About {found.more_labels:,} more labels are needed."


def rate_text(found: Measured) -> str:
    if found.rate is None:
        return f"None of {found.labels:,} labels shows how many of {found.name}."
    return (
        f"{found.rate:.1%} of {found.name}, against a limit of {as_percent(round(found.limit, 3))} "
        f"({CONFIDENCE:.0%} interval {found.low:.1%} to {found.high:.1%}, from {found.labels:,} "
        "labels)."
    )


def unknown_text(counts: Mapping[str, int]) -> str:
    named = ", ".join(f"{show(name)} ({count:,})" for name, count in counts.items())
    return f"The model lacks these labels, so their rows count as mistakes: {named}."
