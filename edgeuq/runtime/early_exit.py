"""Early exit: the encoder runs stage by stage, and rows that are sure enough leave the batch."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Exit, Graph
from edgeuq.errors import BundleError, OptionError
from edgeuq.modalities.modality import Positions, Prepared
from edgeuq.runtime.batches import filled
from edgeuq.runtime.devices.discovery import Device
from edgeuq.runtime.devices.session import Session, Tensor, download
from edgeuq.runtime.engine import Engine, Method, Values
from edgeuq.runtime.fitted_parts import check_statistics, read_exit_novelty
from edgeuq.runtime.heads import HeadRun
from edgeuq.spelling import option
from edgeuq.uncertainty.exits import DISSENT, EXIT, NOVELTY_AT_EXIT, dissent
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling
from edgeuq.uncertainty.summary import Draws

STAGED_METHODS = ("softmax", "mc")
_ROWS = "@rows"  # where a group's rows stand in their batch
_STUDENT = "@student"  # its logits
_NOVEL = "@novel"  # whether an exit has found the row unfamiliar

Notes = dict[str, Array]  # what is known of the rows that are still in the batch, rows first


@dataclass(frozen=True, eq=False)
class StagedMethod(Method):
    exit_runs: Mapping[int, HeadRun]  # by block


@dataclass(slots=True)
class _Screened(Prepared):
    """Rows whose feed also holds what the student made of them."""

    groups: Sequence[Array] = ()  # the rows that it is sure of, and the others


class StagedEngine(Engine):
    """`encode` gives the values of each group of rows that left together, and `sample` joins them.

    Where a row leaves is settled in the stages, with dropout off, so it is the same for every
    method. The uncut encoder is never opened.
    """

    early_exit = True

    def __init__(
        self,
        bundle: Bundle,
        device: Device,
        threads: int | None,
        max_batch_tokens: int | None,
        reads_novelty: bool = True,
    ) -> None:
        manifest = bundle.manifest
        assert manifest.early_exit is not None
        self.plan = manifest.early_exit
        super().__init__(bundle, device, threads, max_batch_tokens)
        self._full_depth = manifest.full_depth
        self.novelty = read_exit_novelty(bundle) if reads_novelty else None
        if self.novelty:
            check_statistics(bundle, self.novelty, self.prepare.statistics.width)

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(name for name in super().methods if name in STAGED_METHODS)

    def draw(
        self,
        prepared: Prepared,
        methods: tuple[Method, ...],
        views: Sequence[str] = (),
        on_progress: Callable[[int], None] | None = None,
    ) -> list[Draws]:
        if prepared.count > 1 and (student := self.plan.student):
            prepared = self._screened(prepared, student)
        return super().draw(prepared, methods, views, on_progress)

    def _screened(self, prepared: Prepared, student: Exit) -> _Screened:
        """The student sees all rows first, so that those which go on fill whole batches."""
        (stage, session), found = self._stages(0)[0], {}
        for rows, tokens in self.batches(prepared, ()):
            feed = self.feed(prepared, rows, tokens)
            results = session.run({name: feed[name] for name in stage.inputs}, stage.outputs)
            for name, result in zip(stage.outputs, results, strict=True):
                if name not in found:
                    found[name] = np.empty((prepared.count, *result.shape[1:]), result.dtype)
                found[name][rows] = result
        sure = found[student.margin] >= self.plan.threshold
        return _Screened(
            prepared.count,
            lambda rows: prepared.feed(rows) | {name: each[rows] for name, each in found.items()},
            prepared.lengths,
            prepared.truncated_rows,
            groups=[np.flatnonzero(each) for each in (sure, ~sure)],
        )

    def batches(
        self, prepared: Prepared, methods: tuple[Method, ...]
    ) -> list[tuple[Positions, int]]:
        if not isinstance(prepared, _Screened):
            return super().batches(prepared, methods)
        batches: list[tuple[Positions, int]] = []
        for group in prepared.groups:
            lengths = None if prepared.lengths is None else prepared.lengths[group]
            planned = super().batches(Prepared(len(group), prepared.feed, lengths), methods)
            batches += [(group[rows], tokens) for rows, tokens in planned]
        return batches

    def encode(self, feed: Mapping[str, Array]) -> Values:
        values: dict[str, Tensor] = dict(feed)
        count = len(next(iter(feed.values())))
        notes: Notes = {_ROWS: np.arange(count)}
        if self.novelty:
            notes |= {INPUT: self.prepare.statistics(feed), _NOVEL: np.zeros(count, bool)}
        groups: Values = []
        for (stage, session), way_out in zip(
            self._stages(0), (*self.plan.exits, None), strict=True
        ):
            if way_out is None or way_out.margin not in values:
                inputs = {name: values[name] for name in stage.inputs}
                results = session.run(inputs, stage.outputs, stay=True)
                values.update(zip(stage.outputs, results, strict=True))
            if way_out is None:
                break
            sure = self._leaving(way_out, values, notes)
            leaving = np.count_nonzero(sure)
            if leaving == len(sure):
                break
            if leaving:
                leave, stay = np.flatnonzero(sure), np.flatnonzero(~sure)
                if self.shapes is not None:
                    leave, stay = filled(leave), filled(stay)
                read = notes | {name: download(values[name]) for name in way_out.head.inputs}
                groups.append({n: each[leave] for n, each in read.items()} | {EXIT: way_out.block})
                notes = {name: each[stay] for name, each in notes.items()}
                values = {
                    name: self._rows_of(download(values[name]), axis, len(sure)).take(stay, axis)
                    for name, axis in way_out.carried.items()
                }
        return [*groups, values | notes | {EXIT: way_out.block if way_out else self._full_depth}]

    def _rows_of(self, tensor: Array, axis: int, rows: int) -> Array:
        if tensor.shape[axis : axis + 1] != (rows,):
            raise BundleError(
                f"The manifest of {self.bundle.name} gives an exit a wrong batch axis. Copy the "
                "bundle again, or fit its exits again."
            )
        return tensor

    def _leaving(self, way_out: Exit, values: Mapping[str, Tensor], notes: Notes) -> Array:
        """Which rows leave here. What the exit learns of the others goes into `notes`."""
        sure: Array = download(values[way_out.margin]) >= self.plan.threshold
        if way_out.logits:
            notes[_STUDENT] = download(values[way_out.logits])
        if self.novelty is None:
            return sure
        if not notes[_NOVEL].all():
            fit = self.novelty.by_exit[str(way_out.block)]
            views = {name: download(values[name]) for name in fit.views}
            notes[NOVELTY_AT_EXIT] = fit.novelty(notes | views)
            notes[_NOVEL] = notes[_NOVEL] | (notes[NOVELTY_AT_EXIT] > self.novelty.gate)
        familiar: Array = sure & ~notes[_NOVEL]
        return familiar

    def sample(self, values: Values, method: Method, tokens: int, rows: int) -> Array:
        assert isinstance(method, StagedMethod)
        samples = []
        for group in values:
            run = method.exit_runs.get(group[EXIT], method.runs[0])
            drawn = run(group, tokens, self.budget / rows, run.graph.outputs[:1], rows)[0]
            if group[EXIT] and _STUDENT in group:
                group[DISSENT] = dissent(group[_STUDENT], drawn[:, 0])
                factors = np.exp(-self.plan.dissent_weight * group[DISSENT], dtype=drawn.dtype)
                drawn = drawn * factors[:, None, None]
            samples.append(drawn)
        return _in_batch_order(values, samples)

    def _open_encoder(self, encoder: int) -> list[tuple[Graph, Session]]:
        return _open_stages(self)

    def view(self, values: Values, view: str, tokens: int) -> Array:
        """The dissent is known once a method has been sampled."""
        return _in_batch_order(values, [self._of_group(each, view, tokens) for each in values])

    def _of_group(self, group: dict[str, Tensor], view: str, tokens: int) -> Array:
        if view == EXIT:
            return np.full(len(group[_ROWS]), group[EXIT])
        if view == DISSENT:
            return np.asarray(group.get(DISSENT, np.zeros(len(group[_ROWS]), np.float32)))
        assert view == NOVELTY_AT_EXIT and self.novelty
        if group[EXIT] < self._full_depth:
            return np.asarray(group[NOVELTY_AT_EXIT][:, None])
        fit = self.novelty.by_exit[str(self._full_depth)]
        views = {name: Engine.view(self, [group], name, tokens) for name in fit.views}
        return fit.novelty(views | {INPUT: group[INPUT]})[:, None]

    def _method(self, sampling: Sampling) -> Method:
        method = super()._method(sampling)
        sampling, head = method.sampling, method.head
        if sampling.method not in STAGED_METHODS:
            raise OptionError(
                f"The method {sampling.method} reads the encoder's last features, which a row "
                "that exits early never reaches. Use softmax or mc, or leave out "
                f"{option('--early-exit')}."
            )
        sampler = SAMPLERS[head.sampler]
        # An exit learns the model's probabilities, which leave the level of its logits open.
        output = dataclasses.replace(head.output, normalised=True)
        return StagedMethod(
            dataclasses.replace(sampling, early_exit=True),
            dataclasses.replace(head, output=output),
            method.runs,
            {
                each.block: HeadRun(each.head, self.session(each.head), sampler, sampling)
                for each in self.plan.exits
            },
        )


class EveryExitEngine(Engine):
    """Takes all rows through all stages. Any output of a stage is then a view, by its name."""

    def _open_encoder(self, encoder: int) -> list[tuple[Graph, Session]]:
        return _open_stages(self)

    def view(self, values: Values, view: str, tokens: int) -> Array:
        if view == INPUT or view in self.bundle.manifest.encoders[0].views:
            return super().view(values, view, tokens)
        return download(values[0][view])


def _in_batch_order(groups: Values, results: list[Array]) -> Array:
    if len(results) == 1:
        return results[0]
    # A row that was repeated to fill a group is taken once.
    _, firsts = np.unique(np.concatenate([each[_ROWS] for each in groups]), return_index=True)
    return np.concatenate(results)[firsts]


def _open_stages(engine: Engine) -> list[tuple[Graph, Session]]:
    manifest = engine.bundle.manifest
    assert manifest.early_exit is not None
    masks = {item.name for item in manifest.inputs if item.role == "attention_mask"}
    if masks.isdisjoint(manifest.early_exit.stages[0].inputs):
        engine._padding = 0  # an exit could not tell padding from text
    return [(stage, engine.session(stage)) for stage in manifest.early_exit.stages]
