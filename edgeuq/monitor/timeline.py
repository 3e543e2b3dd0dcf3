"""What each version answered, over real time, in a bounded number of periods."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from edgeuq.monitor.fields import is_deferred
from edgeuq.monitor.logs import Record
from edgeuq.monitor.state import Period
from edgeuq.tables.times import as_seconds

_MOST_PERIODS, _MOST_VERSIONS = 128, 32


def time_of(record: Record) -> str | None:
    """Only a log's results have one: any other `time` is a kept column."""
    is_logged = "id" in record and "version" in record and isinstance(record.get("time"), str)
    return record["time"] if is_logged else None


def seconds_of(times: Iterable[str | None]) -> list[float]:
    """Since 1970, or NaN."""
    return [*map(float, as_seconds([str(each) for each in times], "time"))]


def with_results(
    seconds: int, periods: tuple[Period, ...], records: Sequence[Record]
) -> tuple[int, tuple[Period, ...]]:
    """The length of a period doubles as they run out."""
    new = Counter(
        (time[:19], str(record["version"]), is_deferred(record))
        for record in records
        if (time := time_of(record))
    )
    counts = [(each.start, each.version, each.rows, each.deferred) for each in periods]
    for ((_, version, defer), rows), start in zip(
        new.items(), seconds_of(time for time, _, _ in new), strict=True
    ):
        counts += [] if math.isnan(start) else [(int(start), version, rows, rows * defer)]
    while len({start // seconds for start, *_ in counts}) > _MOST_PERIODS:
        seconds *= 2
    merged: dict[tuple[int, str], tuple[int, int]] = {}
    for start, version, rows, deferred in counts:
        earlier = merged.get(key := (start - start % seconds, version), (0, 0))
        merged[key] = earlier[0] + rows, earlier[1] + deferred
    ordered = sorted(merged.items(), key=lambda each: each[0][0])[-_MOST_PERIODS * _MOST_VERSIONS :]
    return seconds, tuple(
        Period(start=start, version=version, rows=rows, deferred=deferred)
        for (start, version), (rows, deferred) in ordered
    )
