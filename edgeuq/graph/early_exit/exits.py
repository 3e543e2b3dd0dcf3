"""An encoder with exits: where they can stand, and the graphs that run them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from edgeuq.bundle import Bundle, Exit, Graph, HeadGraph, content_name
from edgeuq.graph.early_exit import exit_heads
from edgeuq.graph.early_exit.exit_heads import (
    ExitWeights,
    add_decision,
    add_mean,
    by_position,
    offer,
)
from edgeuq.graph.early_exit.stages import (
    Cut,
    cut_stages,
    find_cuts,
    find_word_vectors,
    is_per_token,
)
from edgeuq.graph.edit import Builder, name_of
from edgeuq.graph.int8.rewriting import expose_levels
from edgeuq.graph.shapes import Probe, Shapes, probe_shapes
from edgeuq.graph.splitting.cut import extract, names
from edgeuq.graph.splitting.split import describe_stage
from edgeuq.graph.structure import work
from edgeuq.uncertainty.exits import exit_output
from edgeuq.uncertainty.samplers import Noise


@dataclass(frozen=True)
class Staged:
    stages: tuple[Graph, ...]
    exits: tuple[Exit, ...]
    files: dict[str, bytes]


@dataclass(frozen=True)
class Trunk:
    """A bundle's encoder, reduced to its head's inputs and its views. The weights stay put."""

    model: ir.Model
    shapes: Shapes
    cuts: Sequence[Cut]
    attention_mask: str | None
    share: float  # of the work of a full pass
    reads_text: bool  # if so, every exit reads one position for each token

    @property
    def full_work(self) -> float:
        return work(self.model.graph, self.shapes) / self.share

    def values_per_row(self, cut: Cut) -> int:
        """Of what its exit reads, in the first probe."""
        values = ir.convenience.create_value_mapping(self.model.graph)
        return self.shapes.values_per_row(values[cut.output])

    def with_positions(self) -> ir.Model:
        """The uncut encoder, which also gives what each exit reads."""
        model = self.model.clone()
        build, values = Builder(model.graph), ir.convenience.create_value_mapping(model.graph)
        for cut in self.cuts:
            positions = build("Identity", by_position(build, values[cut.output], self.shapes))
            offer(
                model.graph, positions, exit_output(cut.block, "positions"), ["batch", None, None]
            )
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
            offer(graph, features, exit_output(cut.block, "features"), ["batch", width])
            offer(graph, logits, exit_output(cut.block, "logits"), ["batch", classes])
            offer(graph, margin, exit_output(cut.block, "margin"), ["batch"])
            mean = add_mean(build, positions, mask)
            offer(graph, mean, exit_output(cut.block, "mean"), ["batch", None])
        return model

    def stages(self, heads: Mapping[Cut, ExitWeights]) -> list[ir.Model]:
        """The stage after the student's looks the words up again, so only the inputs cross."""
        ends = [(*cut.carried, *_exit_outputs(cut)) for cut in heads]
        return cut_stages(self.with_exits(heads), [*ends, names(self.model.graph.outputs)])

    def exit_alone(self, cut: Cut, weights: ExitWeights) -> ir.Model:
        return extract(self.with_exits({cut: weights}), [cut.output], _exit_outputs(cut))

    def staged(self, heads: Mapping[Cut, ExitWeights], scales: Mapping[Cut, float]) -> Staged:
        """`scales` multiply the logits that each exit gives out, but not its margin."""
        files: dict[str, bytes] = {}

        def store(stem: str, model: ir.Model) -> str:
            content = ir.to_proto(model).SerializeToString()
            files[name := content_name(stem, content, ".onnx")] = content
            return name

        stages = tuple(
            describe_stage(store(f"stage{number}", model), model, self.shapes, self.full_work)
            for number, model in enumerate(self.stages(heads), 1)
        )
        exits = []
        for cut, weights in heads.items():
            head = exit_heads.sampling_head(
                exit_output(cut.block, "features"), weights, scales[cut]
            )
            exits.append(self._exit(cut, weights, head, store(f"exit{cut.block}", head)))
        return Staged(stages, tuple(exits), files)

    def _exit(self, cut: Cut, weights: ExitWeights, head: ir.Model, file: str) -> Exit:
        width, rate = len(weights.logits), exit_heads.DROPOUT_RATE
        noise = Noise(input=exit_heads.MASK, key=f"exit.{cut.block}", shape=(width,), rate=rate)
        return Exit(
            block=cut.block,
            margin=exit_output(cut.block, "margin"),
            carried=dict(cut.carried),
            logits="" if cut.block else exit_output(0, "logits"),
            head=HeadGraph(
                file=file,
                inputs=(exit_output(cut.block, "features"),),
                outputs=names(head.graph.outputs),
                widest=max(weights.logits.shape),
                work=0.0,
                noise=(noise,),
            ),
        )


def _exit_outputs(cut: Cut) -> list[str]:
    parts = ["features", "mean", "margin"] + ([] if cut.block else ["logits"])
    return [exit_output(cut.block, part) for part in parts]


def open_trunk(bundle: Bundle, probes: Sequence[Probe], scratch: Path) -> Trunk:
    manifest = bundle.manifest
    ((stage,), (head,)) = manifest.encoders[0].stages, manifest.heads["softmax"].graphs
    wanted = dict.fromkeys((*head.inputs, *manifest.encoders[0].views.values()))
    read = [name for name in wanted if name in stage.outputs]
    model = extract(ir.load(bundle.path(stage.file)), (), read)
    expose_levels(model.graph, manifest.encoders[0].block_outputs)
    taken = names(model.graph.inputs)
    probes = [dataclasses.replace(p, feed={n: p.feed[n] for n in taken}) for p in probes]
    shapes = probe_shapes(model, probes, scratch)
    masks = (item.name for item in manifest.inputs if item.role == "attention_mask")
    mask = next((name for name in masks if name in taken), None)
    values = ir.convenience.create_value_mapping(model.graph)
    inputs = {item.name: 0 for item in manifest.inputs}
    ids = [
        values[item.name] for item in manifest.inputs if item.role == "ids" and item.name in taken
    ]
    words = find_word_vectors(model.graph, ids, shapes)
    cuts = [Cut(0, name_of(words), inputs, 0.0)] if words else []
    cuts += [
        dataclasses.replace(cut, carried=inputs | cut.carried)
        for cut in find_cuts(model, manifest.encoders[0].block_outputs, shapes)
        if not (mask or words) or is_per_token(values[cut.output], shapes)
    ]
    return Trunk(model, shapes, cuts, mask, 1 - head.work, words is not None)
