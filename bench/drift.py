"""The monitor's false alarms and delays, beside a windowed Kolmogorov-Smirnov test's.

edgeuq fit novelty DATA/sst2/train.csv -b sst2.edgeuq
edgeuq calibrate DATA/sst2/validation.csv -b sst2.edgeuq --method softmax
edgeuq score DATA/sst2/validation.csv -b sst2.edgeuq -o reference.jsonl
edgeuq score DATA/sst2/test.csv -b sst2.edgeuq --keep label -o usual.jsonl
edgeuq score DATA/clinc150/test.csv -b sst2.edgeuq -o other.jsonl
python bench/drift.py sst2.edgeuq reference.jsonl usual.jsonl other.jsonl
"""

import argparse
import json
from pathlib import Path

import numpy as np
from scipy import stats

from edgeuq.arrays import Array
from edgeuq.bundle import open_bundle
from edgeuq.limits import FALSE_ALARM_EVERY
from edgeuq.monitor.watch import Sensitivity, Watch
from edgeuq.runtime.plan import make_rules
from edgeuq.runtime.rules import ResultRules
from edgeuq.uncertainty.options import ScoreOptions

FIELDS = ("novelty", "least_confidence", "prediction")
WINDOWS = (25, 100, 400)
STREAMS, NULL_ROWS, CHANGED_ROWS = 100, 100_000, 20_000
BLOCK = 2000
NEIGHBOURS = {"75% overlap": -4, "94% overlap": -16, "30 frames a scene": 30}

Fields = dict[str, Array]


def read(*paths: Path) -> list[dict]:
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def columns(results: list[dict]) -> Fields:
    return {name: np.array([each[name] for each in results]) for name in FIELDS}


class MonitorTest:
    def __init__(self, rules: ResultRules, pool: Fields) -> None:
        self._rules, self._pool = rules, pool

    def first_alarm(self, stream: Array, after: int) -> float:
        watch = Watch(self._rules, Sensitivity(FALSE_ALARM_EVERY, 1))
        for start in range(0, len(stream), BLOCK):
            rows = stream[start : start + BLOCK]
            alarms = watch.observe_all({name: self._pool[name][rows] for name in FIELDS})
            if later := [alarm.row for alarm in alarms if alarm.row > after]:
                return later[0]
        return np.inf


class WindowTest:
    """Two-sample tests of each field, on one window after another, with the same false alarms."""

    def __init__(self, window: int, reference: Fields, pool: Fields) -> None:
        self._window = window
        # For each row of the pool, the shares of the reference below it and up to it.
        self._shares = [
            [np.sort(reference[n]).searchsorted(pool[n], side) / len(reference[n]) for n in FIELDS]
            for side in ("left", "right")
        ]
        rows, level = len(reference["novelty"]), window / FALSE_ALARM_EVERY / len(FIELDS)
        self._critical = stats.kstwo.isf(level, round(rows * window / (rows + window)))

    def first_alarm(self, stream: Array, after: int) -> float:
        size = self._window
        windows = stream[: len(stream) // size * size].reshape(-1, size)
        below, up_to = (np.sort(np.array(each)[:, windows]) for each in self._shares)
        steps = np.arange(size) / size
        distances = np.maximum(below - steps, steps + 1 / size - up_to).max(axis=(0, 2))
        ends = (np.flatnonzero(distances > self._critical) + 1) * size
        return min(ends[ends > after], default=np.inf)


def changes(usual: list[dict], others: int) -> dict[str, Array]:
    """Each changed stream's chance of drawing each row of the pool."""
    is_other = np.arange(len(usual) + others) >= len(usual)
    labels = np.array([str(each["label"]) for each in usual] + [""] * others)

    def mix(first: Array, second: Array, share: float) -> Array:
        return share * first / first.sum() + (1 - share) * second / second.sum()

    found = {f"{s:.0%} other rows": mix(is_other, ~is_other, s) for s in (1, 0.2, 0.1)}
    for label in np.unique(labels[~is_other]):
        found[f"75% {label}"] = mix(labels == label, ~is_other & (labels != label), 0.75)
    return found


def drawn(rng: np.random.Generator, count: int, chances: Array, shared: int, order: Array) -> Array:
    """Places in the pool. `shared` rows in turn are one scene, or if negative, overlap."""
    if shared > 0:
        return rng.choice(len(chances), -(-count // shared), p=chances).repeat(shared)[:count]
    sums = np.convolve(rng.normal(size=count - shared - 1), np.ones(-shared), "valid")
    quantiles = stats.norm.cdf(sums / np.sqrt(-shared))
    return order[np.minimum(chances[order].cumsum().searchsorted(quantiles), len(order) - 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bundle", "reference", "usual", "other"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    usual, other = read(given.usual), read(given.other)
    pool, reference = columns(usual + other), columns(read(given.reference))
    options = ScoreOptions()
    rules = make_rules(open_bundle(given.bundle), options.sampling, options)
    tests = {"monitor": MonitorTest(rules, pool)}
    tests |= {f"KS, window {size}": WindowTest(size, reference, pool) for size in WINDOWS}

    def print_row(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    # Overlapping windows have a like score, which moves their confidence and their prediction.
    side = np.where(pool["prediction"] == pool["prediction"][0], 1, -1)
    order = np.argsort(side * (1 - pool["least_confidence"]))
    as_usual = (np.arange(len(order)) < len(usual)) / len(usual)
    columns_of = [(name, test, 1) for name, test in tests.items()]
    columns_of += [(name, tests["monitor"], shared) for name, shared in NEIGHBOURS.items()]
    print_row("", *(name for name, _, _ in columns_of))

    def first_alarms(test: MonitorTest | WindowTest, shared: int, chances: Array | None) -> Array:
        rng, found = np.random.default_rng(0), []
        for _ in range(STREAMS):
            if chances is None:
                found.append(test.first_alarm(drawn(rng, NULL_ROWS, as_usual, shared, order), 0))
                continue
            before = drawn(rng, rng.integers(1000, 1800), as_usual, shared, order)
            stream = np.append(before, drawn(rng, CHANGED_ROWS, chances, shared, order))
            found.append(test.first_alarm(stream, len(before)) - len(before))
        return np.array(found)

    alarmed = (np.isfinite(first_alarms(*each, None)).sum() for _, *each in columns_of)
    print_row(f"Null streams with an alarm, of {STREAMS}", *alarmed)
    for name, chances in changes(usual, len(other)).items():
        medians = (np.median(first_alarms(*each, chances)) for _, *each in columns_of)
        print_row(
            f"Median delay: {name}", *(f"{m:,.0f}" if m < np.inf else "never" for m in medians)
        )


if __name__ == "__main__":
    main()
