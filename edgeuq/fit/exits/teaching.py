"""The slow part of fitting exits: train a head at each cut, and run them on the held-out rows."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle
from edgeuq.errors import BadRowError, EdgeuqError
from edgeuq.fit.exits.threshold import Costs, HeldOut
from edgeuq.fit.exits.training import compact, train_exit
from edgeuq.graph.early_exit.exit_heads import ExitWeights
from edgeuq.graph.early_exit.exits import Trunk, exit_value, open_trunk
from edgeuq.graph.early_exit.stages import Cut
from edgeuq.graph.shapes import Probe
from edgeuq.graph.splitting.cut import names
from edgeuq.graph.storage import save_graph
from edgeuq.modalities.modality import Prepared
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.engine.batching import plan_batches
from edgeuq.runtime.engine.running import Engine, warn_of_truncation
from edgeuq.runtime.given_rows import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.tables.rows import row_hashes
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.keyed import shuffled
from edgeuq.uncertainty.samplers import Sampling

_MOST_KEPT_VALUES = 2**31  # 4 GB of the blocks' outputs; rows beyond that are left out
_BATCH_ROWS = 24
_PROBE_TOKENS = 24


@dataclass(frozen=True, eq=False)
class Study:
    """All that does not depend on the agreement asked for."""

    bundle: Bundle
    trunk: Trunk
    heads: dict[Cut, ExitWeights]
    costs: Costs
    training_margins: Array  # [exits, rows], in a random order
    held_out: HeldOut
    full_margins: Array  # [held-out rows]
    row_hashes: Array


def study_exits(engine: Engine, training: Rows, held_out: Rows, show: ShowStep) -> Study:
    bundle = engine.bundle
    show("Finding where to cut", None)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        trunk = open_trunk(bundle, _probes(engine, _prepare(engine, held_out)), scratch)
        if not trunk.cuts:
            raise EdgeuqError(
                f"Dropout is sampled from the first block of {bundle.name} on, or it has only "
                "one, so its encoder has no block to skip. Export a deeper model, or with "
                f"{option('--sample', 'head')}."
            )
        heads, margins = _teach(engine, trunk, training, scratch, show)
        answers, full_margins = _examine(engine, trunk, heads, held_out, scratch, show)
    costs = Costs(
        depths=np.array([cut.depth * trunk.share for cut in heads]),
        tolls=np.array([trunk.toll(cut, weights) for cut, weights in heads.items()]),
    )
    hashes = np.concatenate([row_hashes(rows.inputs) for rows in (training, held_out)])
    return Study(bundle, trunk, heads, costs, margins, answers, full_margins, hashes)


def _teach(
    engine: Engine, trunk: Trunk, rows: Rows, scratch: Path, show: ShowStep
) -> tuple[dict[Cut, ExitWeights], Array]:
    rows = rows.take(shuffled(len(rows), "exits.training"))  # a file may be sorted by class
    per_token = sum(map(trunk.values_per_row, trunk.cuts)) / (trunk.shapes.probes[0].tokens or 1)
    fits = _sizes(_prepare(engine, rows)).cumsum() * per_token <= _MOST_KEPT_VALUES
    rows = rows.take(np.arange(max(fits.sum(), 1)))

    blocks: dict[Cut, list[Tensor]] = {cut: [] for cut in trunk.cuts}
    order, targets = [], []
    for batch, values, logits in _encode(engine, trunk.with_positions(), rows, scratch, show):
        order.append(batch)
        targets.append(softmax(logits))
        for cut, batches in blocks.items():
            batches.append(compact(values[exit_value(cut, "positions")]))
    heads, margins = {}, np.empty((len(blocks), len(rows)))
    for at, cut in enumerate(trunk.cuts):
        show("Training the exits", at / len(trunk.cuts))
        heads[cut], margins[at, np.concatenate(order)] = train_exit(blocks.pop(cut), targets)
    return heads, margins


def _examine(
    engine: Engine,
    trunk: Trunk,
    heads: dict[Cut, ExitWeights],
    rows: Rows,
    scratch: Path,
    show: ShowStep,
) -> tuple[HeldOut, Array]:
    """With the operators and the precision that scoring uses, so that the test is of those."""
    shape = (len(heads), len(rows))
    margins, differs = np.empty(shape, np.float32), np.empty(shape, bool)
    full_margins = np.empty(len(rows))
    for batch, values, logits in _encode(engine, trunk.with_exits(heads), rows, scratch, show):
        full_margins[batch] = np.ptp(np.sort(logits)[:, -2:], axis=1)
        for at, cut in enumerate(heads):
            margins[at, batch] = values[exit_value(cut, "margin")]
            differs[at, batch] = values[exit_value(cut, "logits")].argmax(1) != logits.argmax(1)
    return HeldOut(margins, differs, _sizes(_prepare(engine, rows))), full_margins


def _encode(
    engine: Engine, encoder: ir.Model, rows: Rows, scratch: Path, show: ShowStep
) -> Iterator[tuple[Array, dict[str, Array], Array]]:
    """For each batch, which has no padding: its rows, its values, and the full model's logits."""
    path = scratch / "encoder.onnx"
    save_graph(encoder, path)
    session = Session(path, engine.device, engine.threads)
    inputs, outputs = names(encoder.graph.inputs), names(encoder.graph.outputs)
    prepared, plain, done = _prepare(engine, rows), engine.method(Sampling()), 0

    def capacity(tokens: int) -> int:
        return min(_BATCH_ROWS, engine.capacity((plain,), tokens))

    for planned, tokens in plan_batches(prepared, capacity, padding_allowance=0):
        batch = np.arange(prepared.count)[planned]
        with rows.naming_bad_rows():
            feed = prepared.feed(planned)
        results = session.run({name: feed[name] for name in inputs}, outputs)
        values = feed | dict(zip(outputs, results, strict=True))
        logits = engine.sample([values], plain, tokens, len(batch))[:, 0]
        if not (finite := np.isfinite(logits).all(axis=1)).all():
            reason = "the model's output is not finite. Check that the row's values are in range."
            raise rows.named(BadRowError(int(batch[finite.argmin()]), reason))
        yield batch, values, logits
        done += len(batch)
        show(f"Encoding {prepared.count:,} rows", done / prepared.count)
    warn_of_truncation(engine, prepared.truncated, prepared.count)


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
