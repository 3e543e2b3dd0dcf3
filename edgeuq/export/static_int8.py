"""Static quantization: fixed int8 scales for as many layers as can take them, on real rows."""

import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import rewrite
from onnxscript.rewriter.rules.common import fuse_batchnorm_into_conv_rule

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.conversion import Converted, probe
from edgeuq.export.examples import EXAMPLE_ROWS, example_arrays, is_given_as_arrays
from edgeuq.export.modalities import plan_inputs
from edgeuq.export.modalities.plan import InputEvidence, InputPlan
from edgeuq.export.precision import Agreement, agreement
from edgeuq.graph.edit import name_of
from edgeuq.graph.int8.layers import Layer
from edgeuq.graph.int8.per_token import quantise
from edgeuq.graph.int8.ranges import Feed
from edgeuq.graph.int8.rewrite import apply_scales
from edgeuq.graph.int8.static import FixedScales, fix_scales, fixable_layers
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.storage import save_graph
from edgeuq.modalities.sources import read_chunks, read_values
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import ShowStep
from edgeuq.spelling import option
from edgeuq.tables import Inputs
from edgeuq.tables.rows import row_hashes

FEWEST_ROWS = 64
_MOST_SCALE_ROWS, _MOST_JUDGED_ROWS, _HARM_ROWS = 256, 256, 16
# The share of the export's limits that fixed scales may use, since other rows may fare worse.
_SHARE_OF_LIMITS = 2 / 3
# A scale for each token costs a product little, so a fixed one may add only this much error.
_ERROR_OVER_PER_TOKEN = 1.15

_MOST_READ = 100_000


@dataclass(frozen=True)
class Fixed:
    converted: Converted  # with the layers that have fixed scales already rewritten
    judged: Inputs | None = None  # rows that set no scale, if any layer has a fixed one
    checks: dict[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


def fix_what_holds(
    converted: Converted, full: Engine, rows: Callable[[], Inputs], scratch: Path, show: ShowStep
) -> Fixed:
    """Where no layer gets fixed scales, `converted` comes back as it was, with the reason."""
    layers = _fixable(converted.model, converted)
    if not layers:
        return Fixed(converted)
    try:
        if len(real := rows()) >= FEWEST_ROWS:
            return _fix(converted, full, real, scratch, show)
        reason = (
            f"Fixed scales are faster, but need {FEWEST_ROWS} different real rows, and there are "
            f"{len(real)}. Give {option('--example')} a data file or a folder; a tensor or an "
            "array in memory does not count."
        )
    except EdgeuqError as error:  # the other scheme may still serve
        reason = f"Fixed scales are faster, but could not be set. {error}"
    return Fixed(converted, notes=(f"{_slower(layers)} {reason}",))


def _fix(converted: Converted, full: Engine, rows: Inputs, scratch: Path, show: ShowStep) -> Fixed:
    blueprint, model = converted.blueprint, converted.model.clone()
    if any(node.op_type == "BatchNormalization" for node in model.graph):
        model = rewrite(model, [fuse_batchnorm_into_conv_rule])
    shapes, layers = probe(model, blueprint.inputs, scratch), _fixable(model, converted)
    count = min(len(rows) * 2 // 3, _MOST_SCALE_ROWS)
    judged = take(rows, range(count, min(count + _MOST_JUDGED_ROWS, len(rows))))
    setting = blueprint.inputs.with_extremes(take(rows, range(count)), full.prepare)
    scales = fix_scales(
        model,
        shapes,
        layers,
        _feeds(full, setting, lambda done: show("Setting scales", done)),
        len(setting),
        scratch,
        kept=blueprint.block_outputs,
        unbounded=blueprint.inputs.unbounded,
        longest=full.modality.lengths.most,
    )
    trials = _Trials(model, shapes, scales, full, judged, scratch, show)
    chosen = _what_holds(trials, scales.units, any(each.is_convolution for each in layers))
    if not chosen:
        reason = "Fixed scales are faster, but changed its outputs too much on the example rows."
        return Fixed(converted, notes=(f"{_slower(layers)} {reason}",))
    apply_scales(model, scales, chosen)
    checks = {
        "scale_rows": float(count),
        "fixed_layers": float(len(chosen)),
        "fallen_back_layers": float(len(layers) - len(chosen)),
    }
    return Fixed(replace(converted, model=model), judged, checks)


def _what_holds(trials: "_Trials", units: Sequence[tuple[str, ...]], convolves: bool) -> set[str]:
    """All layers, or all but those that do the most harm alone."""
    expected = trials.outputs("fp32", ())
    allowed = np.inf
    if not convolves:
        per_token = trials.outputs("a scale a token", (), others_too=True)
        allowed = _ERROR_OVER_PER_TOKEN * np.abs(per_token - expected).mean()

    def attempt(layers: set[str]) -> Array:
        return trials.outputs(f"fixed scales in {len(layers)} layers", layers, others_too=True)

    def holds(found: Array) -> bool:
        is_close = bool(np.abs(found - expected).mean() <= allowed)
        return is_close and trials.agreement(expected, found).is_within(_SHARE_OF_LIMITS)

    everything = {name for unit in units for name in unit}
    if holds(found := attempt(everything)):
        return everything
    # Most rows are too clear to be moved, and would not tell the layers apart.
    telling = np.argsort(-np.abs(found - expected).mean(axis=1))[:_HARM_ROWS]
    few = replace(trials, rows=take(trials.rows, telling))

    def harm(number: int) -> float:
        found = few.outputs(f"layer {number + 1} of {len(units)} alone", units[number])
        return float(np.nan_to_num(np.abs(found - expected[telling]).mean(), nan=np.inf))

    worst_first = sorted(range(len(units)), key=harm, reverse=True)
    left_out = 1
    while left_out < len(units):
        layers = {name for number in worst_first[left_out:] for name in units[number]}
        if holds(attempt(layers)):
            return layers
        left_out += -(-left_out // 2)
    return set()


@dataclass(frozen=True)
class _Trials:
    """Runs the whole model, with some of its layers in integers, on the rows that judge."""

    model: ir.Model
    shapes: Shapes
    scales: FixedScales
    full: Engine
    rows: Inputs
    scratch: Path
    show: ShowStep

    def outputs(self, what: str, fixed: Collection[str], *, others_too: bool = False) -> Array:
        """With `others_too`, the other layers are as they would be in the bundle, and not fp32."""
        model = self.model.clone()
        apply_scales(model, self.scales, fixed)
        if others_too:
            quantise(model, self.shapes)
        feeds = _feeds(self.full, self.rows, lambda done: self.show(f"Trying {what}", done))
        wanted, taken = [name_of(model.graph.outputs[0])], [name_of(v) for v in model.graph.inputs]
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            save_graph(model, path := Path(folder, "model.onnx"))
            session = Session(path, find_device("cpu"))
            found = [session.run({n: feed[n] for n in taken}, wanted)[0] for feed in feeds]
            del session
        return np.concatenate(found).reshape(len(found), -1)

    def agreement(self, expected: Array, found: Array) -> Agreement:
        return agreement(self.full.bundle.manifest.task, expected, found)


def _fixable(model: ir.Model, converted: Converted) -> list[Layer]:
    blueprint = converted.blueprint
    return fixable_layers(model.graph, blueprint.sampled, blueprint.inputs.unbounded)


def _feeds(full: Engine, rows: Any, on_progress: Callable[[float], None]) -> Iterator[Feed]:
    prepared = full.prepare(rows)
    for row in range(prepared.count):
        on_progress(row / prepared.count)
        yield prepared.feed(np.array([row]))


def _slower(layers: Sequence[Layer]) -> str:
    convolutions = sum(each.is_convolution for each in layers)
    kinds = {
        "convolution": (convolutions, "in floating point, no faster than in fp32"),
        "linear layer": (len(layers) - convolutions, "with a scale for each token"),
    }
    parts = [f"{n} {kind}{'s' * (n > 1)} {how}" for kind, (n, how) in kinds.items() if n]
    return f"int8 runs {', and '.join(parts)}."


def real_rows(given: InputEvidence, plan: InputPlan, first_rows: Any) -> Inputs:
    """Different rows from all over the example, in a seeded random order.

    Files are often sorted by class, so their first rows will not do. A tensor or an array in
    memory gives none, since it is often noise that only shows a shape.
    """
    example = given.example
    if first_rows is None or is_given_as_arrays(example):
        return []
    rows = first_rows if len(first_rows) < EXAMPLE_ROWS else _spread(given, plan)
    is_coded = rows is first_rows and isinstance(rows, np.ndarray)  # a code is no category's name
    if not isinstance(example, str | os.PathLike) and not is_coded:
        rows = read_values(rows, plan.modality, given.reading)
    positions = np.unique(row_hashes(rows), return_index=True)[1]  # in the order of their hashes
    return take(rows, positions)


def take(rows: Inputs, positions: Any) -> Inputs:
    return [rows[at] for at in positions] if isinstance(rows, list) else rows[positions]


def _spread(given: InputEvidence, plan: InputPlan) -> Any:
    example = given.example
    if not isinstance(example, str | os.PathLike):
        return example[:: -(-len(example) // EXAMPLE_ROWS)]
    if (arrays := example_arrays(example)) is not None:
        thinned = {name: each[:: -(-len(each) // EXAMPLE_ROWS)] for name, each in arrays.items()}
        only, *others = thinned.values()
        return plan_inputs(replace(given, example=thinned if others else only))[1]
    kept: Inputs = []
    rng, keys, read = np.random.default_rng(0), np.empty(0), 0
    reading = replace(given.reading, on_error="skip")
    with closing(read_chunks(Path(example), plan.modality.reader, reading)) as chunks:
        for chunk in chunks:
            keys = np.concatenate([keys, rng.random(len(chunk))])
            lowest = np.argsort(keys)[:EXAMPLE_ROWS]
            kept, keys = take([*kept, *chunk.inputs], lowest), keys[lowest]
            if (read := read + len(chunk)) >= _MOST_READ:
                break
    return np.array(kept) if isinstance(chunk.inputs, np.ndarray) else kept
