"""The slow part of fitting exits: teach a head at each cut, then try and time them."""

import itertools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle
from edgeuq.errors import BadRowError, EdgeuqError
from edgeuq.fit.altered_rows import altered_rows
from edgeuq.fit.exits.thresholds import Costs, HeldOut
from edgeuq.fit.exits.timing import time_exits
from edgeuq.fit.exits.training import Lesson, compact, train_exits
from edgeuq.graph.cut import names
from edgeuq.graph.exit_heads import ExitWeights
from edgeuq.graph.exits import Cut, Trunk, open_trunk
from edgeuq.graph.shapes import Probe
from edgeuq.graph.storage import save_graph
from edgeuq.modalities.modality import Prepared
from edgeuq.modalities.text.tokens import TextPreprocessor
from edgeuq.runtime.batches import plan_batches
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.engine import Engine, warn_of_truncation
from edgeuq.runtime.inputs import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.uncertainty.exits import exit_output
from edgeuq.uncertainty.groups import HoldOut, copies_among, find_groups, numbered
from edgeuq.uncertainty.samplers import Sampling

_MOST_KEPT_VALUES = 2**31  # 4 GB of the blocks' outputs; rows beyond that are left out
_MOST_ALTERED_TOKENS, _ALTERED_PER_OWN = 150_000, 2
_OWN_SHARE = 0.6  # of the kept values, where altered rows need room too
_TUNING = HoldOut("exits.tuning", 0.1, 30, 500)
_BATCH_ROWS = 32
_PROBE_TOKENS = 24
_NOT_FINITE = "the model's output is not finite. Check that the row's values are in range."


@dataclass(frozen=True, kw_only=True, eq=False)
class Study:
    """All that does not depend on the agreement asked for."""

    bundle: Bundle
    trunk: Trunk
    heads: dict[Cut, ExitWeights]
    costs: Costs  # as timed
    rows: int  # that taught or tuned
    altered_rows: int
    tuning_margins: Array  # [exits, rows], of rows that taught nothing
    held_out: HeldOut
    exit_logits: Array  # [exits, held-out rows, classes]
    full_logits: Array  # [held-out rows, classes]
    row_hashes: Array

    @property
    def depths(self) -> Array:
        """The value of `exit` for each exit, and then for the full model."""
        return np.array([*(cut.block for cut in self.heads), self.bundle.manifest.full_depth])


def study_exits(engine: Engine, training: Rows, held_out: Rows, show: ShowStep) -> Study:
    bundle = engine.bundle
    show("Finding where to cut", None)
    examined = _prepare(engine, held_out)
    for prepared in (_prepare(engine, training), examined):
        warn_of_truncation(engine, prepared.truncated, prepared.count)
    teaching, tuning = map(training.take, _TUNING.split(len(training), training.groups))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        trunk = open_trunk(bundle, _probes(engine, examined), scratch)
        if not trunk.cuts:
            raise EdgeuqError(_why_no_cut(bundle))
        teaching, altered = _fill_room(engine, trunk, teaching)
        heads = _teach(
            _Teacher(engine, trunk.with_positions(), scratch, show), trunk, teaching, altered
        )
        # With the operators and the precision that scoring uses, so that the test is of those.
        examiner = _Teacher(engine, trunk.with_exits(heads), scratch, show)
        tuning_margins = _examine(examiner, trunk, tuning, "tuning rows")[0]
        margins, exit_logits, full_logits = _examine(examiner, trunk, held_out, "held-out rows")
        del examiner
        show("Timing the exits", None)
        costs = time_exits(engine, trunk, heads, tuning, scratch)
    differs = exit_logits.argmax(axis=2) != full_logits.argmax(axis=1)
    copies, answers = (
        copies_among(row_hashes(held_out.inputs)),
        numbered(full_logits.argmax(axis=1)),
    )
    grouping = find_groups(held_out.groups, copies, answers, -margins.mean(axis=0))
    return Study(
        bundle=bundle,
        trunk=trunk,
        heads=heads,
        costs=costs,
        rows=len(teaching) + len(tuning),
        altered_rows=len(altered),
        tuning_margins=tuning_margins,
        held_out=HeldOut(margins, differs, _sizes(examined), grouping.groups),
        exit_logits=exit_logits,
        full_logits=full_logits,
        row_hashes=np.concatenate([row_hashes(rows.inputs) for rows in (training, held_out)]),
    )


def _why_no_cut(bundle: Bundle) -> str:
    if len(bundle.manifest.encoders[0].block_outputs) < 2:
        return (
            f"{bundle.name} cannot exit early: it has no repeated blocks, such as transformer "
            f"layers, and no word vectors for a student. Try {option('--precision', 'int8')} for "
            "speed."
        )
    return (
        f"Dropout is sampled from the first block of {bundle.name} on, so its encoder has no "
        f"block to skip. Export it with {option('--sample', 'head')}."
    )


class _Teacher:
    """The full model, with an encoder that gives more outputs."""

    def __init__(self, engine: Engine, encoder: ir.Model, scratch: Path, show: ShowStep) -> None:
        path = Path(tempfile.mkdtemp(dir=scratch), "encoder.onnx")
        save_graph(encoder, path)
        self._session = Session(path, engine.device, engine.threads)
        self._inputs, self._outputs = names(encoder.graph.inputs), names(encoder.graph.outputs)
        self._engine, self.show = engine, show

    def answers(self, rows: Rows, noun: str) -> Iterator[tuple[Array, dict[str, Array], Array]]:
        """For each batch, which has no padding: its rows, its values, and the model's logits."""
        engine = self._engine
        prepared, plain, done = _prepare(engine, rows), engine.method(Sampling()), 0
        sizes = _sizes(prepared)

        def capacity(tokens: int) -> int:
            return min(_BATCH_ROWS, engine.capacity((plain,), tokens))

        for planned, tokens in plan_batches(prepared, capacity, padding_allowance=0):
            batch = np.arange(prepared.count)[planned]
            with rows.naming_bad_rows():
                feed = prepared.feed(planned)
            results = self._session.run({name: feed[name] for name in self._inputs}, self._outputs)
            values = feed | dict(zip(self._outputs, results, strict=True))
            logits = engine.sample([values], plain, tokens, len(batch))[:, 0]
            if not (finite := np.isfinite(logits).all(axis=1)).all():
                raise rows.named(BadRowError(int(batch[finite.argmin()]), _NOT_FINITE))
            yield batch, values, logits
            done += sizes[batch].sum()
            self.show(f"Encoding {prepared.count:,} {noun}", done / sizes.sum())


def _fill_room(engine: Engine, trunk: Trunk, rows: Rows) -> tuple[Rows, Rows]:
    """As many of the rows as there is memory for, and altered copies of those."""
    per_token = sum(map(trunk.values_per_row, trunk.cuts)) / (trunk.shapes.probes[0].tokens or 1)
    room = _MOST_KEPT_VALUES / per_token
    own = _sizes(_prepare(engine, rows)).cumsum()
    kept = max(int(np.sum(own <= room * (_OWN_SHARE if trunk.reads_text else 1))), 1)
    rows, altered = rows.take(np.arange(kept)), []
    if trunk.reads_text:
        left = min(_MOST_ALTERED_TOKENS, _ALTERED_PER_OWN * own[kept - 1], room - own[kept - 1])
        assert isinstance(engine.prepare, TextPreprocessor)
        endless = altered_rows(rows.inputs, engine.prepare)
        while left > 0:
            altered += (more := list(itertools.islice(endless, _BATCH_ROWS)))
            left -= _sizes(engine.prepare(more)).sum()
    return rows, replace(Rows.numbered(altered), source="the altered copies")


def _teach(teacher: _Teacher, trunk: Trunk, own: Rows, altered: Rows) -> dict[Cut, ExitWeights]:
    lessons = [
        Lesson(
            [compact(values[exit_output(cut.block, "positions")]) for cut in trunk.cuts],
            torch.from_numpy(logits).float(),
        )
        for rows, noun in ((own, "rows"), (altered, "altered copies"))
        if len(rows)
        for _, values, logits in teacher.answers(rows, noun)
    ]
    show = partial(teacher.show, "Training the exits")
    return dict(zip(trunk.cuts, train_exits(lessons, trunk.reads_text, show), strict=True))


def _examine(examiner: _Teacher, trunk: Trunk, rows: Rows, noun: str) -> tuple[Array, Array, Array]:
    """The exits' margins and logits, each with the exits first, and the full model's logits."""
    order, margins, exit_logits, full_logits = [], [], [], []
    for batch, values, logits in examiner.answers(rows, noun):
        order.append(batch)
        margins.append([values[exit_output(cut.block, "margin")] for cut in trunk.cuts])
        exit_logits.append([values[exit_output(cut.block, "logits")] for cut in trunk.cuts])
        full_logits.append(logits)
    places = np.concatenate(order).argsort()
    return (
        np.hstack(margins)[:, places],
        np.hstack(exit_logits)[:, places],
        np.concatenate(full_logits)[places],
    )


def _prepare(engine: Engine, rows: Rows) -> Prepared:
    with rows.naming_bad_rows():
        return engine.prepare(rows.inputs)


def _sizes(prepared: Prepared) -> Array:
    return np.ones(prepared.count) if prepared.lengths is None else prepared.lengths


def _probes(engine: Engine, prepared: Prepared) -> list[Probe]:
    """The three that `probe_shapes` wants. The first is as long as a typical row, if not long."""
    lengths, rng = engine.modality.lengths, np.random.default_rng(0)
    typical = min(int(_sizes(prepared).mean()), _PROBE_TOKENS, lengths.most // 2)
    short = lengths.clip(max(typical, 4))
    return [
        Probe(rows, tokens, engine.prepare.made_up(rows, tokens, rng, True).feed(slice(0, rows)))
        for rows, tokens in ((2, short), (3, short), (2, lengths.clip(short + 48)))
    ]
