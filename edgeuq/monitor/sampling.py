"""Drawing rows to label from a log, so that few labels say the most about each promise.

Each row gets a random number, which is divided by its stratum's relative chance, and the lowest
are drawn (Ohlsson 1998). The chances are Neyman's, by the model's own probabilities.
"""

import heapq
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.atomic import atomic_file
from edgeuq.errors import OptionError, RowError, warn
from edgeuq.monitor.betting import Draws
from edgeuq.monitor.fields import RESULT_FIELDS, is_deferred, is_error
from edgeuq.monitor.logs import FilePath, Record, as_paths
from edgeuq.monitor.promises import Promise, promises_in
from edgeuq.monitor.rotation import read_unread
from edgeuq.monitor.verdicts import time_hash
from edgeuq.spelling import option
from edgeuq.tables.columns import fold
from edgeuq.tables.results.lines import csv_cell
from edgeuq.tables.sheets import DRAW, ID, LABEL, Draw, id_cell, id_hash

MOST_ROWS = 100_000
_LEAST_CHANCE = 0.5  # of a plain sample's, since drift makes a model wrong where it is sure
_BANDS = 5  # of risk, each a quarter of the one before
_MOST_VERSIONS = 4  # of the latest, in case the logs of a fleet mix them


class Forecast(NamedTuple):
    """What a fully labelled sheet would say, if the model's probabilities are right."""

    name: str
    limit: float
    rate: float
    low: float
    high: float


@dataclass(frozen=True)
class Sample:
    """What `sample` drew, and how precise each promise's rate will be."""

    rows: int
    among: int  # the results of the latest version and policy
    version: str
    forecasts: tuple[Forecast, ...]
    lists_labels: bool


@dataclass
class _Stratum:
    is_accepted: bool
    rows: int = 0
    sums: list[float] = field(default_factory=list)  # for each promise: it bears, it is a hit
    lowest: list[tuple[float, int, Record]] = field(default_factory=list)  # a heap, negated


class _Version:
    def __init__(self, policy: str, size: int) -> None:
        self.promises, self._size = list(promises_in(policy)), size
        self.strata: dict[tuple[Any, ...], _Stratum] = {}

    def add(self, record: Record, number: float) -> None:
        is_accepted = not is_deferred(record)
        chances = [each for own in self.promises for each in _chances(own, record, is_accepted)]
        bands = (min(int(-math.log(hit + 1e-9, 4)), _BANDS - 1) for hit in chances[1::2])
        key = (is_accepted, record.get("defer_reason"), *bands, *map(round, chances[::2]))
        if (own := self.strata.get(key)) is None:
            own = self.strata[key] = _Stratum(is_accepted, 0, [0.0] * len(chances))
        own.rows += 1
        own.sums = [a + b for a, b in zip(own.sums, chances, strict=True)]
        if len(own.lowest) <= self._size:
            heapq.heappush(own.lowest, (-number, own.rows, record))
        elif -number > own.lowest[0][0]:
            heapq.heapreplace(own.lowest, (-number, own.rows, record))


def _chances(promise: Promise, record: Record, is_accepted: bool) -> tuple[float, float]:
    """That the row bears on the promise, and that it counts against it."""
    if promise.what == "max-miss":
        chance, given = record.get("probabilities", {}).get(promise.label, 0), record["prediction"]
        is_given = promise.label in given if isinstance(given, list) else promise.label == given
        return chance, chance * (is_accepted and not is_given)
    if promise.is_of_accepted and not is_accepted:
        return 0, 0
    return 1, record.get(
        "least_confidence", promise.limit
    ) if promise.what == "max-error" else promise.limit


def sample(
    logs: FilePath | Sequence[FilePath],
    output: FilePath,
    *,
    n: int = 300,
    seed: int | None = None,
) -> Sample:
    """Write a sheet of `n` rows to label, drawn from the latest version's results in `logs`.

    The rows come in random order, so the top of the sheet is a sample too.
    """
    paths = as_paths(logs)
    if not (isinstance(n, Integral) and 1 <= n <= MOST_ROWS):
        raise OptionError(f"{option('-n')} is a whole number from 1 to {MOST_ROWS:,}, not {n!r}.")
    if (target := Path(output)).suffix.lower() != ".csv":
        raise OptionError(
            f"A sheet is CSV, which every spreadsheet opens. Name it {target.stem}.csv."
        )
    if target.exists():
        raise OptionError(f"{target} exists, and may hold labels. Name another file, or delete it.")
    # One seed must not draw the same rows again for a longer sheet, or from a longer log.
    lengths = [each.is_file() and each.stat().st_size for each in paths]
    numbers = random.Random(None if seed is None else f"{seed} {n} {lengths}")
    version, own = _latest_version(paths, n, numbers)
    strata = list(own.strata.values())
    sizes = np.array([each.rows for each in strata], float)
    bears, hits = (
        np.array([each.sums[at::2] for each in strata]) / sizes[:, None] for at in (0, 1)
    )
    relative = _relative_chances(own.promises, sizes / sizes.sum(), bears, hits)
    ranked = sorted(
        (-number / relative[at], at, place, record)
        for at, stratum in enumerate(strata)
        for number, place, record in stratum.lowest
    )
    chances = np.minimum(relative * (ranked[n][0] if ranked[n:] else np.inf), 1)
    # The sheet keeps them as half floats.
    weights = (chances @ sizes / sizes.sum() / chances).astype(np.float16).astype(float)
    accepted = [weight for weight, each in zip(weights, strata, strict=True) if each.is_accepted]
    heaviest = weights.max(), max(accepted, default=weights.max())
    counts, sheet = Counter(at for _, at, _, _ in ranked[:n]), numbers.getrandbits(32)
    rows = [
        (
            record,
            Draw(
                id_hash(record[ID]),
                time_hash(record),
                sheet,
                counts.total(),
                at,
                counts[at],
                weights[at],
                *heaviest,
            ),
        )
        for _, at, _, record in ranked[:n]
    ]
    numbers.shuffle(rows)
    _write_sheet(target, rows)
    forecasts = (
        _forecast(promise, bears[:, at], hits[:, at], chances * sizes, weights, heaviest)
        for at, promise in enumerate(own.promises)
        if bears[:, at].any()
    )
    lists_labels = isinstance(rows[0][0]["prediction"], list)
    return Sample(len(rows), int(sizes.sum()), version, tuple(forecasts), lists_labels)


def _latest_version(
    paths: Sequence[Path], size: int, numbers: random.Random
) -> tuple[str, _Version]:
    versions: dict[tuple[str, str], _Version] = {}
    latest, total = ("", ("", "")), 0
    for block, _ in read_unread(paths, "utf-8", (), "", False):
        for record in (each for each in block if not is_error(each)):
            total += 1
            try:
                stamp = record["version"], record["policy"]
                latest = max(latest, (record["time"], stamp)) if record[ID] != "" else latest
                if stamp not in versions:
                    for stale in [each for each in versions if each != latest[1]][:-_MOST_VERSIONS]:
                        del versions[stale]
                    versions[stamp] = _Version(stamp[1], size)
                versions[stamp].add(record, numbers.random())
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise RowError(
                    f"Row {total} is not as {option('--log')} writes it, with an `id`, a `time`, a "
                    "`version` and a `policy`. Give the log of `serve` or `score`, unchanged.",
                    total,
                ) from error
    if not total:
        raise RowError("There are no results to draw from. Name a log that holds some.")
    own = versions[latest[1]]
    if others := total - sum(each.rows for each in own.strata.values()):
        warn(f"Left out {others:,} results of an earlier version or policy.")
    return latest[1][0], own


def _relative_chances(
    promises: Sequence[Promise], shares: Array, bears: Array, hits: Array
) -> Array:
    """With a mean of 1 over the rows. `bears` and `hits` are [strata, promises]."""
    limits = np.array([each.limit for each in promises])
    variances = hits * (1 - limits) ** 2 + (bears - hits) * limits**2
    spread = np.sqrt((variances / (shares @ variances + 1e-12)).sum(axis=1)) + 1e-9
    for _ in range(50):  # the floor takes from the others
        spread = np.maximum(spread / (shares @ spread), _LEAST_CHANCE)
    return np.asarray(spread)


def _forecast(
    promise: Promise,
    bears: Array,
    hits: Array,
    drawn: Array,
    weights: Array,
    heaviest: tuple[float, float],
) -> Forecast:
    counts = np.concatenate([drawn * hits, drawn * (bears - hits)])
    are_hits, weights = np.repeat([1.0, 0.0], len(drawn)), np.tile(weights, 2)
    has, of_hits = counts > 0, np.array(heaviest[promise.is_of_accepted] / heaviest[0])
    draws = Draws(are_hits[has], weights[has] / heaviest[0], of_hits, counts[has])
    rate = float(np.average(are_hits, weights=counts * weights))
    return Forecast(promise.name, promise.limit, rate, *draws.interval())


def _write_sheet(path: Path, rows: Sequence[tuple[Record, Draw]]) -> None:
    """Kept columns are those before `prediction`. The mark tells Excel that it is UTF-8."""
    found = (name for record, _ in rows for name in takewhile("prediction".__ne__, record))
    kept = [n for n in dict.fromkeys(found) if n not in ("row", ID, "time")]
    own = {f"input_{name}": name for name in RESULT_FIELDS}  # as the model knows them
    given = rows[0][0]["prediction"]
    labels = list(given) if isinstance(given, dict) else [LABEL]
    taken = {*map(fold, labels), ID, DRAW}
    lines: list[Sequence[Any]] = [
        [ID, *(f"input_{n}" if fold(n) in taken else own.get(n, n) for n in kept), *labels, DRAW]
    ]
    for record, draw in rows:
        lines.append(
            [id_cell(record[ID]), *map(record.get, kept), *[None] * len(labels), draw.text()]
        )
    with atomic_file(path) as stream:
        text = "".join(",".join(map(csv_cell, line)) + "\r\n" for line in lines)
        stream.write(text.encode("utf-8-sig", "replace"))
