"""What each block and each exit costs on this machine, for one row at a time."""

import time
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.fit.exits.thresholds import Costs
from edgeuq.graph.cut import names
from edgeuq.graph.exit_heads import ExitWeights
from edgeuq.graph.exits import Cut, Trunk
from edgeuq.graph.storage import save_graph
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session, Tensor
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.plan import make_plan
from edgeuq.tables import Rows
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.summary import Draws

_ROWS, _ROUNDS = 12, 7


@dataclass(frozen=True)
class _Step:
    session: Session
    inputs: Sequence[str]
    outputs: Sequence[str]

    def seconds(self, values: dict[str, Tensor]) -> float:
        began = time.perf_counter()
        results = self.session.run({n: values[n] for n in self.inputs}, self.outputs, stay=True)
        values.update(zip(self.outputs, results, strict=True))
        return time.perf_counter() - began


def time_exits(
    engine: Engine, trunk: Trunk, heads: Mapping[Cut, ExitWeights], rows: Rows, scratch: Path
) -> Costs:
    """Other programs can only add to a time, so each step counts with its least of several."""

    def opened(model: ir.Model, file: str, threads: int | None) -> _Step:
        save_graph(model, scratch / file)
        session = Session(scratch / file, engine.device, threads, Tuning(spins=False))
        return _Step(session, names(model.graph.inputs), names(model.graph.outputs))

    # The student is a light stage, which gets no threads. A probe shares its stage's.
    threads = [engine.threads if cut.block else 1 for cut in heads] + [engine.threads]
    models = trunk.stages(heads)
    stages = [opened(each, f"stage{at}.onnx", threads[at]) for at, each in enumerate(models)]
    probes = {
        at: opened(trunk.exit_alone(cut, weights), f"probe{at}.onnx", engine.threads)
        for at, (cut, weights) in enumerate(heads.items())
        if cut.block
    }
    plan = make_plan(engine, ScoreOptions(Sampling(), raw=True))
    rows = rows.take(np.arange(min(len(rows), _ROWS)))
    sizes, outside = np.ones(len(rows)), np.full(len(rows), np.inf)
    in_stages, in_probes = np.full((2, len(rows), len(stages)), np.inf)
    feeds: dict[int, dict[str, Array]] = {}
    for at in np.tile(np.arange(len(rows)), _ROUNDS).tolist():
        began = time.perf_counter()
        prepared = engine.prepare(rows.inputs[at : at + 1])
        ((positions, tokens),) = engine.batches(prepared, ())
        feeds[at] = engine.feed(prepared, positions, tokens)
        values: dict[str, Tensor] = dict(feeds[at])
        reading = time.perf_counter() - began
        in_stages[at] = np.minimum(in_stages[at], [stage.seconds(values) for stage in stages])
        began = time.perf_counter()
        logits = engine.sample([values], plan.method, tokens, 1)
        plan.kind(Draws(logits, logits[:, 0]), plan.method.head.output, plan.labels).mistakes(
            sizes[:1]
        )
        outside[at] = min(outside[at], reading + time.perf_counter() - began)
        for place, probe in probes.items():
            in_probes[at, place] = min(in_probes[at, place], probe.seconds(values))
        sizes[at] = tokens or 1
    # All of the student's stage is toll, and the last stage has none.
    tolls = np.minimum(in_probes, in_stages)
    tolls[:, -1] = 0
    uncut = _uncut(engine, list(feeds.values()))
    return costs_from(outside, in_stages - tolls, tolls[:, :-1], sizes, uncut)


def _uncut(engine: Engine, feeds: Sequence[Mapping[str, Array]]) -> float:
    """The encoder's seconds for all the rows. It comes last, since its threads go on spinning."""
    seconds = [
        [timeit.timeit(partial(engine.encode, feed), number=1) for feed in feeds]
        for _ in range(_ROUNDS)
    ]
    return float(np.min(seconds, axis=0).sum())


def costs_from(outside: Array, blocks: Array, tolls: Array, sizes: Array, uncut: float) -> Costs:
    """From seconds with the rows first: outside the encoder, in each stage, and in each exit.

    What the stages take beyond the uncut encoder is the price of the cuts, and so is toll too.
    """
    cutting = max(blocks.sum() - uncut, 0)
    blocks, tolls = blocks * (1 - cutting / blocks.sum()), tolls + cutting / tolls.size
    full = outside + blocks.sum(axis=1)
    depths = outside.sum() + blocks.sum(axis=0).cumsum()[:-1]
    # A pass takes a fixed time, and one for each token. Neither can be under 0.
    per_token = np.cov(sizes, full, bias=True)[0, 1] / (sizes.var() or 1)
    per_token = np.clip(per_token, 0, full.mean() / sizes.mean())
    return Costs(
        depths=depths / full.sum(),
        tolls=tolls.sum(axis=0) / full.sum(),
        by_size=float(per_token * sizes.mean() / full.mean()),
    )
