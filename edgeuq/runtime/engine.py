"""From rows to draws: each batch goes through the encoder once, and then through the heads."""

import functools
import math
import shlex
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from edgeuq.arrays import Array, is_finite
from edgeuq.bundle import Bundle, Graph, Head
from edgeuq.bundle.manifest import WHOLE_FILE
from edgeuq.errors import BadRowError, OptionError, RowError, warn
from edgeuq.modalities.modality import Positions, Prepared
from edgeuq.runtime.batches import (
    MOST_ROWS,
    FixedShapes,
    plan_batches,
    power_of_two_within,
    row_size,
)
from edgeuq.runtime.devices.cores import usable_cores
from edgeuq.runtime.devices.discovery import Device
from edgeuq.runtime.devices.lanes import Batch, Result, in_lanes
from edgeuq.runtime.devices.session import Session, Tensor, download
from edgeuq.runtime.heads import HeadRun, WholeRun
from edgeuq.runtime.sessions import Sessions
from edgeuq.spelling import option
from edgeuq.tasks import TASKS
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling
from edgeuq.uncertainty.summary import Draws

# A CPU is fastest on batches that stay in its cache; a GPU needs large ones, and minds a call
# more than it minds padding.
_CPU_BATCH_TOKENS, _CPU_PADDING = 512, 16
_GPU_BATCH_TOKENS, _GPU_PADDING = 16384, 4096
_BATCHES_A_LANE = 4
_MOST_BYTES_IN_LANES = 2**27  # of a bundle, since lanes share a second session
_ONE_ROW = slice(0, 1)

Values = list[dict[str, Tensor]]  # for each encoder that has run, its inputs and outputs by name


@dataclass(frozen=True, eq=False)
class Method:
    """A head with one choice of sampling, ready to run."""

    sampling: Sampling
    head: Head
    runs: tuple[HeadRun, ...]
    whole: WholeRun | None = field(default=None, kw_only=True)  # for one row of a small model

    @property
    def draws(self) -> int:
        return sum(run.draws * run.graph.members for run in self.runs)


class Engine:
    early_exit = False  # see early_exit.py

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        threads: int | None = None,
        max_batch_tokens: int | None = None,
    ) -> None:
        manifest = bundle.manifest
        on_cpu = device.is_processor
        self.bundle = bundle
        self.device = device
        self.threads = threads
        self.budget = max_batch_tokens or (_CPU_BATCH_TOKENS if on_cpu else _GPU_BATCH_TOKENS)
        self.modality = manifest.modality
        self.prepare = self.modality.preprocessor(bundle.checked)
        pads = self.modality.lengths.pads
        self._padding = (_CPU_PADDING if on_cpu else _GPU_PADDING) if pads else 0
        self.shapes = None if on_cpu else FixedShapes(manifest)
        self.check_length: Callable[[Engine, int], None] | None = None  # `self_check` sets it
        self._checked_lengths: set[int] = set()
        is_small = sum(each.size for each in manifest.files.values()) <= _MOST_BYTES_IN_LANES
        has_lanes = on_cpu and is_small and max_batch_tokens is None
        self._lanes = (threads or usable_cores()) if has_lanes else 1
        self._most_rows = MOST_ROWS
        if device.kind == "tensorrt":  # whose one range of shapes spans all rows at all lengths
            self._most_rows = self._rows_that_fit((), self.modality.lengths.most)
        self.session = Sessions(bundle, device, threads, self._most_rows)
        # An ensemble's other encoders are loaded only for a method that reads them.
        self._stages = functools.cache(weakly(self._open_encoder))
        self.method: Callable[[Sampling], Method] = functools.lru_cache(8)(weakly(self._method))
        self.capacity: Callable[[tuple[Method, ...], int], int]
        self.capacity = functools.lru_cache(1024)(weakly(self._batch_rows))
        self._plain = self.method(Sampling())

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(self.bundle.manifest.heads)

    def draw(
        self,
        prepared: Prepared,
        methods: tuple[Method, ...],
        views: Sequence[str] = (),
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Draws]:
        """Each method's draws, in input order, from one pass through the encoder."""
        count = prepared.count
        if count == 1 and len(methods) == 1 and not (views or on_progress or self.shapes):
            # A device's usual call, in which the steps below would outweigh a small model.
            if whole := methods[0].whole:
                return [as_draws(whole(prepared.feed(_ONE_ROW)), {}, prepared.truncated_rows)]
            tokens = 0 if prepared.lengths is None else int(prepared.lengths[0])
            drawn = self.sample(self.encode(prepared.feed(_ONE_ROW)), methods[0], tokens, 1)
            return [as_draws(drawn, {}, prepared.truncated_rows)]

        def run(batch: tuple[Positions, int]) -> tuple[Positions, int, list[Array]]:
            rows, tokens = batch
            values = self.encode(self.feed(prepared, rows, tokens))
            size = len(rows) if isinstance(rows, np.ndarray) else min(rows.stop, count) - rows.start
            drawn = [self.sample(values, method, tokens, size) for method in methods]
            return rows, size, drawn + [self.view(values, name, tokens) for name in views]

        outputs: list[Array] = []
        for rows, size, batch in self.each(run, self.batches(prepared, methods)):
            if size == count and isinstance(rows, slice):
                outputs = batch  # the only batch, and already in order
            else:
                outputs = outputs or [np.empty((count, *a.shape[1:]), a.dtype) for a in batch]
                for output, part in zip(outputs, batch, strict=True):
                    output[rows] = part
            if on_progress is not None:
                on_progress(size if self.shapes is None else np.unique(np.asarray(rows)).size)
        if not outputs:
            raise RowError("There are no rows to score. Pass at least one.")
        seen = dict(zip(views, outputs[len(methods) :], strict=True)) if views else {}
        return [as_draws(drawn, seen, prepared.truncated_rows) for drawn in outputs[: len(methods)]]

    def each(self, run: Callable[[Batch], Result], batches: Sequence[Batch]) -> Iterator[Result]:
        """In order, and side by side where there are enough to keep every core busy."""
        if self._lanes > 1 and len(batches) >= _BATCHES_A_LANE * self._lanes:
            return in_lanes(run, batches, self._lanes)
        return map(run, batches)

    def batches(
        self, prepared: Prepared, methods: tuple[Method, ...]
    ) -> list[tuple[Positions, int]]:
        """Each batch's rows and its length. On a GPU, its last row may be repeated."""
        if prepared.count == 1 and self.shapes is None:
            return [(_ONE_ROW, 0 if prepared.lengths is None else int(prepared.lengths[0]))]
        capacity = functools.partial(self.capacity, methods)
        plan = plan_batches if self.shapes is None else self.shapes.plan
        return list(plan(prepared, capacity, self._padding))

    def feed(self, prepared: Prepared, rows: Positions, tokens: int) -> dict[str, Array]:
        """The model's inputs for one of `batches`."""
        feed = prepared.feed(rows)
        if self.shapes is None:
            return feed
        if self.check_length is not None and tokens not in self._checked_lengths:
            self.check_length(self, tokens)
            self._checked_lengths.add(tokens)
        return self.shapes.widened(feed, tokens)

    def encode(self, feed: Mapping[str, Array]) -> Values:
        """Runs the first encoder. `sample` adds any others, when a head first reads them."""
        return [self.run_encoder(0, feed)]

    def sample(self, values: Values, method: Method, tokens: int, rows: int) -> Array:
        """[rows, draws, outputs], with the noise-free draw first."""
        budget, sampler = self.budget / rows, method.head.sampler
        if len(method.runs) == 1 and sampler != "members":
            return self._run_head(method.runs[0], values, tokens, budget, rows)
        members = [self._run_head(run, values, tokens, budget, rows) for run in method.runs]
        return _join_members(members, noisy=SAMPLERS[sampler].random)

    def full_pass(self, feed: Mapping[str, Array], tokens: int) -> Array:
        """[rows, outputs]: the model's own, through every block and with dropout off."""
        return self._run_head(self._plain.runs[0], [self.run_encoder(0, feed)], tokens, 1)[:, 0]

    def run_encoder(self, encoder: int, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = dict(feed)
        for stage, session in self._stages(encoder):
            inputs = {name: values[name] for name in stage.inputs}
            results = session.run(inputs, stage.outputs, stay=True)
            values.update(zip(stage.outputs, results, strict=True))
        return values

    def _run_head(
        self, run: HeadRun, values: Values, tokens: int, budget: float, rows: int = 1
    ) -> Array:
        graph = run.graph
        while len(values) <= graph.encoder:
            feed = {item.name: values[0][item.name] for item in self.bundle.manifest.inputs}
            values.append(self.run_encoder(len(values), feed))
        known = values[graph.encoder]
        for name in graph.inputs:
            if name not in known:
                self._add_plain_outputs(known, tokens)
        return run(known, tokens, budget, graph.outputs[:1], rows)[0]

    def view(self, values: Values, view: str, tokens: int) -> Array:
        if view == INPUT:
            return self.prepare.statistics(values[0])
        name = self.bundle.manifest.encoders[0].views[view]
        if name not in values[0]:
            self._add_plain_outputs(values[0], tokens)
        return download(values[0][name])

    def _add_plain_outputs(self, known: dict[str, Tensor], tokens: int) -> None:
        """The model's own outputs, and the views that lie after its first sampled site."""
        run = self._plain.runs[0]
        results = run(known, tokens, math.ulp(0), run.graph.outputs)
        known.update(zip(run.graph.outputs, results, strict=True))

    def _open_encoder(self, encoder: int) -> list[tuple[Graph, Session]]:
        stages = self.bundle.manifest.encoders[encoder].stages
        return [(stage, self.session(stage)) for stage in stages]

    def _batch_rows(self, methods: tuple[Method, ...], tokens: int) -> int:
        return self._rows_that_fit((self._plain, *methods), tokens)

    def _rows_that_fit(self, methods: tuple[Method, ...], tokens: int) -> int:
        encoders = self.bundle.manifest.encoders
        runs = [run for method in methods for run in method.runs]
        sizes = [row_size(stage, tokens) for encoder in encoders for stage in encoder.stages]
        sizes += [run.size(tokens) for run in runs]
        rows = min(int(self.budget / max([*sizes, tokens]) if sizes else 1), self._most_rows)
        if self.shapes is None:
            return max(1, rows)
        samples = max((run.draws * run.graph.members for run in runs), default=1)
        return power_of_two_within(min(rows, MOST_ROWS // samples))

    def _method(self, sampling: Sampling) -> Method:
        heads = self.bundle.manifest.heads
        name = sampling.method
        if name not in heads:
            raise OptionError(_missing_method(name, self.bundle))
        head = heads[name]
        if sampling.masks != "stratified" and head.sampler != "dropout":
            raise OptionError(f"The method {name} draws no masks. Leave out `masks`, or use mc.")
        if sampling.dropout_rate is not None and head.sampler != "dropout":
            raise OptionError(
                f"The method {name} runs with dropout off, so a dropout rate would do nothing. "
                f"Add {option('--method', 'mc')}, or leave out {option('--dropout-rate')}."
            )
        sampler = SAMPLERS[head.sampler]
        for graph in head.graphs:
            self._stages(graph.encoder)
        runs = tuple(HeadRun(g, self.session(g), sampler, sampling) for g in head.graphs)
        sampling = replace(sampling, method=name, early_exit=False)
        return Method(sampling, head, runs, whole=self._whole(head, runs[0]))

    def _whole(self, head: Head, run: HeadRun) -> WholeRun | None:
        manifest = self.bundle.manifest
        is_exported = head.graphs == manifest.heads["softmax"].graphs
        is_offered = WHOLE_FILE in manifest.files and is_exported and head.sampler != "members"
        if not is_offered or self.device.kind != "cpu" or run.size(0) > self.budget:
            return None
        if any("tokens" in noise.shape for noise in run.graph.noise):
            return None  # its masks depend on the row's length
        read = {name for each in (*manifest.encoders[0].stages, run.graph) for name in each.inputs}
        if not read.issuperset(item.name for item in manifest.inputs):
            return None  # a graph refuses an input that it does not have
        return run.through(self.session(replace(run.graph, file=WHOLE_FILE, work=0.0)))


def _join_members(members: list[Array], noisy: bool) -> Array:
    """All of their samples, after the mean of their noise-free draws."""
    noise_free = np.concatenate([each[:, :1] for each in members] if noisy else members, axis=1)
    samples = [each[:, 1:] for each in members] if noisy else [noise_free]
    return np.concatenate([noise_free.mean(axis=1, keepdims=True), *samples], axis=1)


def as_draws(outputs: Array, views: dict[str, Array], cut: Sequence[int]) -> Draws:
    if not is_finite(outputs):
        row = int(np.isfinite(outputs).all(axis=(1, 2)).argmin())
        reason = "the model's output is not finite. Check that the row's values are in range."
        raise BadRowError(row, reason)
    samples = outputs[:, 1:] if outputs.shape[1] > 1 else outputs
    return Draws(samples, outputs[:, 0], views, cut)


def _missing_method(name: str, bundle: Bundle) -> str:
    manifest = bundle.manifest
    if name == "mc" and "members" in manifest.source:
        return (
            f"Not every member of {bundle.name} has dropout to sample. Use "
            f"{option('--method', 'ensemble')}, or export again with "
            f"{option('--add-dropout', 'RATE')} (such as 0.1)."
        )
    if name == "mc" and not manifest.encoders[0].views:
        return (
            f"{bundle.name} has no layers, and so no dropout to sample. Use "
            f"{option('--method', 'softmax')}, or export several models as an ensemble."
        )
    if name == "mc":
        return (
            f"{bundle.name} has no dropout to sample, so every MC sample would be the same. Use "
            f"{option('--method', 'softmax')}, export again with "
            f"{option('--add-dropout', 'RATE')} (such as 0.1), or export a model that was trained "
            "with dropout."
        )
    if name in manifest.task.fittable:
        ood = " --ood FILE" if name == "prior" else ""
        command = f"edgeuq fit {name} TRAIN{ood} -b {shlex.quote(str(bundle.folder))}"
        return f"The method {name} is not fitted in {bundle.name}. Fit it with: {command}"
    methods = ", ".join(manifest.heads)
    if any(name in task.fittable for task in TASKS.values()):
        return (
            f"{bundle.name} {manifest.task.does}, so {name} has no meaning. Use one of: {methods}."
        )
    return f"{bundle.name} has no method {name!r}. Choose one of: {methods}."


def warn_of_truncation(engine: Engine, truncated: int, rows: int) -> None:
    if truncated:
        noun, limit = engine.modality.reader.noun, engine.modality.lengths.limit
        warn(f"{truncated:,} of {rows:,} {noun}s were cut to the model's limit of {limit}.")


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method that its own object can keep. In a cycle, a model that was let go would keep
    its memory and its mapped files until the next collection."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> Any:
        bound = reference()
        assert bound is not None, "whoever uses an engine's part must keep the engine"
        return bound(*arguments)

    return call
