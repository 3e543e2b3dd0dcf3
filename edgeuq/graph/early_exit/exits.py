"""An encoder with exits: where they can stand, what they cost, and the graphs that run them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from edgeuq.bundle import Bundle, Exit, Graph, HeadGraph, content_name
from edgeuq.graph.early_exit import exit_heads
from edgeuq.graph.early_exit.exit_heads import ExitWeights, add_decision, by_position, offer
from edgeuq.graph.early_exit.stages import Cut, cut_stages, find_cuts
from edgeuq.graph.edit import Builder
from edgeuq.graph.shapes import Probe, Shapes, probe_shapes
from edgeuq.graph.splitting.cut import extract, names
from edgeuq.graph.splitting.split import describe_stage
from edgeuq.graph.structure import work
from edgeuq.uncertainty.samplers import Noise

_CALL_WORK = 3e6  # one more call of ONNX Runtime takes about as long as this many multiply-adds


def exit_value(cut: Cut, part: str) -> str:
    """The name of an exit's `positions`, `features`, `logits` or `margin`."""
    return f"exit.{cut.block}.{part}"


@dataclass(frozen=True)
class Staged:
    stages: tuple[Graph, ...]
    exits: tuple[Exit, ...]
    files: dict[str, bytes]


@dataclass(frozen=True)
class Trunk:
    """A bundle's encoder, reduced to what its head reads. Its weights stay in the bundle."""

    model: ir.Model
    shapes: Shapes
    cuts: Sequence[Cut]
    attention_mask: str | None
    share: float  # of the work of a full pass

    @property
    def full_work(self) -> float:
        return work(self.model.graph, self.shapes) / self.share

    def values_per_row(self, cut: Cut) -> int:
        """Of the block's output, in the first probe."""
        values = ir.convenience.create_value_mapping(self.model.graph)
        return self.shapes.values_per_row(values[cut.output])

    def toll(self, cut: Cut, weights: ExitWeights) -> float:
        """What an exit adds to a row that reaches it, as a share of a full pass."""
        per_value = weights.scores.shape[1] + weights.features.shape[1]
        added = self.values_per_row(cut) * per_value + weights.logits.size + _CALL_WORK
        return float(added * self.shapes.probes[0].rows / self.full_work)

    def with_positions(self) -> ir.Model:
        """The uncut encoder, which also gives what each exit reads."""
        model = self.model.clone()
        build, values = Builder(model.graph), ir.convenience.create_value_mapping(model.graph)
        for cut in self.cuts:
            positions = build("Identity", by_position(build, values[cut.output], self.shapes))
            offer(model.graph, positions, exit_value(cut, "positions"), ["batch", None, None])
        return model

    def with_exits(self, heads: Mapping[Cut, ExitWeights]) -> ir.Model:
        """The uncut encoder, which also gives what each of these exits answers."""
        model = self.model.clone()
        graph = model.graph
        build, values = Builder(graph), ir.convenience.create_value_mapping(graph)
        mask = values[self.attention_mask] if self.attention_mask else None
        for cut, weights in heads.items():
            positions = by_position(build, values[cut.output], self.shapes)
            features, logits, margin = add_decision(build, positions, mask, weights)
            width, classes = weights.logits.shape
            offer(graph, features, exit_value(cut, "features"), ["batch", width])
            offer(graph, logits, exit_value(cut, "logits"), ["batch", classes])
            offer(graph, margin, exit_value(cut, "margin"), ["batch"])
        return model

    def staged(self, heads: Mapping[Cut, ExitWeights], scales: Mapping[Cut, float]) -> Staged:
        """`scales` multiply the logits that each exit gives out, but not its margin."""
        files: dict[str, bytes] = {}

        def store(stem: str, model: ir.Model) -> str:
            content = ir.to_proto(model).SerializeToString()
            files[name := content_name(stem, content, ".onnx")] = content
            return name

        outputs = [
            (*cut.carried, exit_value(cut, "features"), exit_value(cut, "margin")) for cut in heads
        ]
        models = cut_stages(self.with_exits(heads), [*outputs, names(self.model.graph.outputs)])
        stages = tuple(
            describe_stage(store(f"stage{number}", model), model, self.shapes, self.full_work)
            for number, model in enumerate(models, 1)
        )
        exits = []
        for cut, weights in heads.items():
            head = exit_heads.sampling_head(exit_value(cut, "features"), weights, scales[cut])
            exits.append(self._exit(cut, weights, head, store(f"exit{cut.block}", head)))
        return Staged(stages, tuple(exits), files)

    def _exit(self, cut: Cut, weights: ExitWeights, head: ir.Model, file: str) -> Exit:
        width, rate = len(weights.logits), exit_heads.DROPOUT_RATE
        noise = Noise(input=exit_heads.MASK, key=f"exit.{cut.block}", shape=(width,), rate=rate)
        return Exit(
            block=cut.block,
            margin=exit_value(cut, "margin"),
            carried=dict(cut.carried),
            head=HeadGraph(
                file=file,
                inputs=(exit_value(cut, "features"),),
                outputs=names(head.graph.outputs),
                widest=max(weights.logits.shape),
                work=0.0,
                noise=(noise,),
            ),
        )


def open_trunk(bundle: Bundle, probes: Sequence[Probe], scratch: Path) -> Trunk:
    manifest = bundle.manifest
    ((stage,), (head,)) = manifest.encoders[0].stages, manifest.heads["softmax"].graphs
    read = [name for name in head.inputs if name in stage.outputs]
    model = extract(ir.load(bundle.path(stage.file)), (), read)
    taken = names(model.graph.inputs)
    probes = [dataclasses.replace(p, feed={n: p.feed[n] for n in taken}) for p in probes]
    shapes = probe_shapes(model, probes, scratch)
    masks = (item.name for item in manifest.inputs if item.role == "attention_mask")
    mask = next((name for name in masks if name in taken), None)
    values = ir.convenience.create_value_mapping(model.graph)
    inputs = {item.name: 0 for item in manifest.inputs}
    cuts = [
        dataclasses.replace(cut, carried=inputs | cut.carried)
        for cut in find_cuts(model, manifest.encoders[0].block_outputs, shapes)
        if mask is None or _is_per_token(values[cut.output], shapes)
    ]
    return Trunk(model, shapes, cuts, mask, 1 - head.work)


def _is_per_token(value: ir.Value, shapes: Shapes) -> bool:
    """Whether the attention mask tells which of the value's positions are padding."""
    probed = zip(shapes.probes, shapes.sizes(value), strict=True)
    return all(len(sizes) == 3 and probe.tokens in sizes for probe, sizes in probed)
