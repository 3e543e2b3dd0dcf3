"""Early exit: the encoder runs stage by stage, and rows that are sure enough leave the batch."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Graph
from edgeuq.errors import OptionError
from edgeuq.runtime.devices.providers import Device
from edgeuq.runtime.devices.session import Session, Tensor, download
from edgeuq.runtime.engine.batching import filled
from edgeuq.runtime.engine.heads import HeadRun
from edgeuq.runtime.engine.running import Engine, Method, Values
from edgeuq.spelling import option
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

EXIT = "exit"  # a view and a result field: how many blocks each row went through
STAGED_METHODS = ("softmax", "mc")
_ROWS = "@rows"  # where a group's rows stand in their batch


@dataclass(frozen=True, eq=False)
class StagedMethod(Method):
    exit_runs: Mapping[int, HeadRun]  # by block


class StagedEngine(Engine):
    """`encode` gives the values of each group of rows that left together, and `sample` joins them.

    Where a row leaves is settled in the stages, with dropout off, so it is the same for every
    method. The uncut encoder is never opened.
    """

    early_exit = True

    def __init__(
        self, bundle: Bundle, device: Device, threads: int | None, max_batch_tokens: int | None
    ) -> None:
        manifest = bundle.manifest
        assert manifest.early_exit is not None
        self._plan = manifest.early_exit
        self._blocks = len(manifest.encoders[0].block_outputs)
        super().__init__(bundle, device, threads, max_batch_tokens)
        masks = {item.name for item in manifest.inputs if item.role == "attention_mask"}
        if masks.isdisjoint(self._plan.stages[0].inputs):
            self._padding = 0  # an exit could not tell padding from text

    @property
    def methods(self) -> tuple[str, ...]:
        return tuple(name for name in super().methods if name in STAGED_METHODS)

    def encode(self, feed: Mapping[str, Array]) -> Values:
        values: dict[str, Tensor] = dict(feed)
        rows = np.arange(len(next(iter(feed.values()))))
        groups: Values = []
        stages = self._stages(0)
        for (stage, session), way_out in zip(stages, (*self._plan.exits, None), strict=True):
            results = session.run({n: values[n] for n in stage.inputs}, stage.outputs, stay=True)
            values.update(zip(stage.outputs, results, strict=True))
            if way_out is None:
                break
            sure = download(values[way_out.margin]) >= self._plan.threshold
            leaving = np.count_nonzero(sure)
            if leaving == len(rows):
                break
            if leaving:
                leave, stay = np.flatnonzero(sure), np.flatnonzero(~sure)
                if self.shapes is not None:
                    leave, stay = filled(leave), filled(stay)
                features = {name: download(values[name])[leave] for name in way_out.head.inputs}
                groups.append(features | {_ROWS: rows[leave], EXIT: way_out.block})
                rows = rows[stay]
                values = {
                    name: download(values[name]).take(stay, axis)
                    for name, axis in way_out.carried.items()
                }
        return [*groups, values | {_ROWS: rows, EXIT: way_out.block if way_out else self._blocks}]

    def sample(self, values: Values, method: Method, tokens: int, rows: int) -> Array:
        assert isinstance(method, StagedMethod)
        samples = []
        for group in values:
            run = method.exit_runs.get(group[EXIT], method.runs[0])
            samples.append(run(group, tokens, self.budget / rows, run.graph.outputs[:1], rows)[0])
        return _in_batch_order(values, samples)

    def _open_encoder(self, encoder: int) -> list[tuple[Graph, Session]]:
        return [(stage, self.session(stage)) for stage in self._plan.stages]

    def view(self, values: Values, view: str, tokens: int) -> Array:
        assert view == EXIT
        return _in_batch_order(values, [np.full(len(each[_ROWS]), each[EXIT]) for each in values])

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
                for each in self._plan.exits
            },
        )


def refuse_deep_measure(measure: str | None) -> None:
    if measure in ("energy", "novelty", "hybrid"):
        raise OptionError(
            f"The measure {measure} needs every row to go through the whole encoder. Choose "
            f"another measure, or leave out {option('--early-exit')}."
        )


def _in_batch_order(groups: Values, results: list[Array]) -> Array:
    if len(results) == 1:
        return results[0]
    # A row that was repeated to fill a group is taken once.
    _, firsts = np.unique(np.concatenate([each[_ROWS] for each in groups]), return_index=True)
    return np.concatenate(results)[firsts]
