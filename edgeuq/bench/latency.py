"""Timing methods against each other. They take turns, so that a machine's drift cancels."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.bench.intervals import median
from edgeuq.bench.results import Latency
from edgeuq.runtime.plan import ScorePlan
from edgeuq.tables import Rows

_WARM_UP_ROUNDS = 5
# Rounds of one row each: a 99th percentile needs a hundred, unless the model is too slow.
_FEWEST_ROUNDS, _ENOUGH_ROUNDS, _MOST_ROUNDS = 5, 100, 1000
_ROUNDS_WITH_EXITS = 400  # where one row may take fifty times as long as the next
_SECONDS, _MOST_SECONDS = 2.0, 15.0  # for each method
_MOST_BATCH_ROWS, _MOST_BATCH_ROUNDS = 4096, 15

Clock = Callable[[], float]


def timing_sample(dataset: Rows) -> Rows:
    """Rows in a seeded random order, so that any first few are typical of the file."""
    return dataset.take(np.random.default_rng(0).permutation(len(dataset))[:_MOST_BATCH_ROWS])


def answer(plan: ScorePlan, rows: Rows) -> None:
    """The work that is timed: from raw rows to their predictions and uncertainty."""
    for piece in rows.pieces(piece_size(plan)):
        with piece.naming_bad_rows():
            _answer(plan, piece.inputs)


def measure_latency(
    plans: Sequence[ScorePlan], sample: Rows, clock: Clock = time.perf_counter
) -> list[Latency]:
    """Each plan's latency. The first is the baseline."""
    whole, parts = _time_single_rows(plans, sample, clock)
    count = int(np.clip(_SECONDS / whole.mean(axis=0).max(), 2, None))
    batch = sample.take(np.arange(min(count, len(sample))))
    batch_seconds = _time_batches(plans, batch, clock)
    parts_ms = (1000 * np.median(parts, axis=0)).tolist()
    return [
        Latency(
            timings=len(seconds),
            p50_ms=1000 * float(np.percentile(seconds, 50)),
            p95_ms=1000 * float(np.percentile(seconds, 95)),
            p99_ms=1000 * float(np.percentile(seconds, 99)),
            mean_ms=1000 * float(seconds.mean()),
            relative_cost=median(seconds / whole[:, 0]),
            preprocess_ms=preprocess,
            encoder_ms=encoder,
            head_ms=head,
            batch_rows=len(batch),
            rows_per_second=len(batch) / float(np.median(batched)),
        )
        for seconds, (preprocess, encoder, head), batched in zip(
            whole.T, parts_ms, batch_seconds.T, strict=True
        )
    ]


def take_turns(
    tasks: Sequence[Callable[[], object]], random: np.random.Generator, clock: Clock
) -> Array:
    """Each task's seconds. The order is random, since whichever runs later finds warmer caches."""
    seconds = np.empty(len(tasks))
    for turn in random.permutation(len(tasks)).tolist():
        start = clock()
        tasks[turn]()
        seconds[turn] = clock() - start
    return seconds


def _answer(plan: ScorePlan, inputs: Any) -> object:
    scores = plan.score(inputs)
    return scores.prediction, plan.measure and scores.uncertainty  # computed when read


def _time_single_rows(
    plans: Sequence[ScorePlan], sample: Rows, clock: Clock
) -> tuple[Array, Array]:
    """Seconds for the whole call [rounds, plans], and for its parts [rounds, plans, 3]."""
    random = np.random.default_rng(0)
    whole, parts = [], []
    spent = 0.0
    enough = _ROUNDS_WITH_EXITS if any(p.engine.early_exit for p in plans) else _ENOUGH_ROUNDS
    for number in range(_WARM_UP_ROUNDS + _MOST_ROUNDS):
        row = sample.take(np.array([number % len(sample)]))
        with row.naming_bad_rows():
            parts.append(_time_parts(plans, row.inputs, random, clock))
            tasks = [partial(_answer, plan, row.inputs) for plan in plans]
            whole.append(take_turns(tasks, random, clock))
        spent += whole[-1].mean()
        rounds = len(whole) - _WARM_UP_ROUNDS
        if (rounds >= enough and spent > _SECONDS) or (
            rounds >= _FEWEST_ROUNDS and spent > _MOST_SECONDS
        ):
            break
    return np.array(whole[_WARM_UP_ROUNDS:]), np.array(parts[_WARM_UP_ROUNDS:])


def _time_parts(
    plans: Sequence[ScorePlan], row: Any, random: np.random.Generator, clock: Clock
) -> list[tuple[float, float, float]]:
    engine = plans[0].engine
    start = clock()
    prepared = engine.prepare(row)
    ((positions, tokens),) = engine.batches(prepared, ())
    feed = engine.feed(prepared, positions, tokens)
    fed = clock()
    values, encoding = {}, {}
    for engine in dict.fromkeys(plan.engine for plan in plans):
        began = clock()
        values[engine] = engine.encode(feed)[0]
        encoding[engine] = clock() - began
    # Each gets its own copy, so that none is spared work that another has left in it.
    heads = [
        partial(each.engine.sample, [dict(values[each.engine])], each.method, tokens, 1)
        for each in plans
    ]
    timed = zip(plans, take_turns(heads, random, clock).tolist(), strict=True)
    return [(fed - start, encoding[plan.engine], head) for plan, head in timed]


def _time_batches(plans: Sequence[ScorePlan], batch: Rows, clock: Clock) -> Array:
    """Seconds [rounds, plans]."""
    random = np.random.default_rng(0)
    tasks = [partial(answer, plan, batch) for plan in plans]
    tasks[0]()  # the first large batch grows ONNX Runtime's arena
    rounds = [take_turns(tasks, random, clock) for _ in range(2)]
    while len(rounds) < _MOST_BATCH_ROUNDS and np.mean(rounds) * len(rounds) < _SECONDS:
        rounds.append(take_turns(tasks, random, clock))
    return np.array(rounds)
