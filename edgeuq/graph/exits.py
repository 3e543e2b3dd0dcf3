"""An encoder with exits: where it can be cut into stages, and the graphs that run them."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from edgeuq.bundle import Bundle, Exit, Graph, HeadGraph, content_name
from edgeuq.graph import exit_heads
from edgeuq.graph.cut import crossing, extract, names
from edgeuq.graph.edit import Builder, downstream, name_of
from edgeuq.graph.exit_heads import ExitWeights, add_decision, add_mean, by_position, offer
from edgeuq.graph.int8.rewrite import expose_levels
from edgeuq.graph.int8.signs import settle_signs
from edgeuq.graph.shapes import Probe, Shapes, probe_shapes
from edgeuq.graph.split import describe_stage
from edgeuq.graph.storage import load_graph
from edgeuq.graph.structure import weighted_layers, work
from edgeuq.uncertainty.exits import exit_output
from edgeuq.uncertainty.samplers import Noise

_LEAST_WORK_LEFT = 0.01  # after the last block, there is nothing to skip
_ROUNDING = ("Round", "QuantizeLinear", "DynamicQuantizeLinear")


@dataclass(frozen=True, eq=False)
class Cut:
    """A place where rows may leave the encoder."""

    block: int  # how many blocks lie before it
    output: str  # the last of those blocks' output, or for the student the word vectors
    carried: dict[str, int]  # what is still needed after it, with each value's batch axis
    depth: float  # the share of the encoder's work that lies before it


def find_cuts(encoder: ir.Model, block_outputs: Sequence[str], shapes: Shapes) -> list[Cut]:
    graph = encoder.graph
    values = ir.convenience.create_value_mapping(graph)
    cuts = []
    for block, name in enumerate(block_outputs, 1):
        if name not in values or shapes.batch_axis(values[name]) is None:
            continue
        later, crosses = crossing(graph, values[name].consumers(), shapes)
        finished = [value for value in graph.outputs if value.producer() not in later]
        left = work(later, shapes) / work(graph, shapes)
        if _LEAST_WORK_LEFT <= left < 1:
            carried = {name_of(v): shapes.batch_axis(v) or 0 for v in (*crosses, *finished)}
            cuts.append(Cut(block, name, carried, 1 - left))
    return cuts


def find_word_vectors(graph: ir.Graph, ids: Sequence[ir.Value], shapes: Shapes) -> ir.Value | None:
    """The last vector for each token that no layer has yet worked on. Of several, the widest."""
    layers = [node.outputs[0] for node in weighted_layers(graph)]
    # An int8 model rounds a copy for its first layers.
    rounded = [node.outputs[0] for node in graph if node.op_type in _ROUNDING]
    untouched = downstream(graph, ids) - downstream(graph, [*layers, *rounded])

    def width(value: ir.Value) -> int:
        dtype = shapes.dtype(value)
        if dtype is None or not dtype.is_floating_point() or not is_per_token(value, shapes):
            return 0
        return max((size for size in shapes.axes(value) if isinstance(size, int)), default=0)

    found = [v for node in reversed(graph) for v in node.outputs if v in untouched and width(v) > 1]
    return max(found, key=width, default=None)


def is_per_token(value: ir.Value, shapes: Shapes) -> bool:
    """Whether it has a position for each token, so that an attention mask tells its padding."""
    probed = zip(shapes.probes, shapes.sizes(value), strict=True)
    has_tokens = all(len(sizes) == 3 and probe.tokens in sizes for probe, sizes in probed)
    return has_tokens and shapes.batch_axis(value) is not None


def cut_stages(encoder: ir.Model, ends: Sequence[Sequence[str]]) -> list[ir.Model]:
    """One stage for each list of values, which computes them from what earlier stages gave."""
    known = list(names(encoder.graph.inputs))
    stages = []
    for needed in ends:
        outputs = [name for name in needed if name not in known]
        stages.append(extract(encoder, known, outputs))
        known += outputs
    return stages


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
            settle_signs((model := model.clone()).graph)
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
    model = extract(load_graph(bundle.graph(stage.file)), (), read)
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
