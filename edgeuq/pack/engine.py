"""The encoders and heads of one method and their noise, in one graph as the engine runs them."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from edgeuq.arrays import Array
from edgeuq.bundle import HeadGraph, StoredGraph
from edgeuq.graph.edit import Builder, name_of
from edgeuq.graph.storage import load_graph
from edgeuq.pack.novelty import statistics_term
from edgeuq.pack.tasks.summary import DrawNodes
from edgeuq.pack.terms import Term
from edgeuq.runtime.engine import Engine, Method
from edgeuq.uncertainty.novelty import INPUT
from edgeuq.uncertainty.samplers import SAMPLERS, Noise, Sampling

_BITS = (np.arange(256) >> np.arange(8)[:, None] & 1).astype(np.float32)  # [bit, byte]

_SHARED_SIZES = ("batch", "tokens")


def mask_bytes(method: Method, max_tokens: int) -> int:
    """What a method's dropout masks take in the file; 0 for other samplers."""
    if method.head.sampler != "dropout":
        return 0
    units = sum(math.prod(n.sizes(max_tokens)) for g in method.head.graphs for n in g.noise)
    return units * _bytes_per_unit(method)


def noise_value(
    build: Builder, noise: Noise, method: Method, tokens: Term | None, max_tokens: int
) -> ir.Value:
    """[draws, *shape]. `tokens` is the batch's length, as int64 [1], for a model of text."""
    sampler = SAMPLERS[method.head.sampler]
    if not sampler.random:
        return build("Expand", np.ones(1, np.float32), _shape(build, [1], noise, tokens))
    draws = sampler.draws(noise, noise.sizes(max_tokens), method.sampling)
    if method.head.sampler != "dropout":
        return build.constant(np.stack(list(draws)))

    # One bit a draw, since masks over tokens must reach the longest text.
    count, groups = 1 + method.sampling.k, _bytes_per_unit(method)
    stored = np.zeros((groups, *noise.sizes(max_tokens)), np.uint8)
    scales: Array = np.zeros((count, *(1 for _ in noise.shape)), np.float32)
    for draw, mask in enumerate(draws):
        bit, group = divmod(draw, groups)
        stored[group] |= (mask > 0).astype(np.uint8) << bit
        scales[draw] = mask.max()
    packed = build.constant(stored)
    if "tokens" in noise.shape:
        ends = _shape(build, [groups], noise, tokens)
        packed = build("Slice", packed, [0] * stored.ndim, ends)
    bits = build("Gather", _BITS, build("Cast", packed, to=int(ir.DataType.INT32)), axis=1)
    sizes = build("Concat", [8 * groups], build("Shape", packed, start=1), axis=0)
    return build("Mul", build("Slice", build("Reshape", bits, sizes), [0], [count], [0]), scales)


def _bytes_per_unit(method: Method) -> int:
    return math.ceil((1 + method.sampling.k) / 8)


def _shape(build: Builder, leading: list[int], noise: Noise, tokens: Term | None) -> ir.Value:
    if tokens is None or "tokens" not in noise.shape:
        return build.constant([*leading, *noise.sizes(0)])
    length = tokens.op("Add", [noise.spare_tokens]).value
    sizes = (length if size == "tokens" else [size] for size in noise.shape)
    return build("Concat", leading, *sizes, axis=0)


class JoinedGraph:
    def __init__(self, model: ir.Model, engine: Engine) -> None:
        self._model = model
        self._build = Builder(model.graph)
        self._bundle = engine.bundle
        self._prepare = engine.prepare
        self._plain = engine.method(Sampling())
        self._inputs = {name_of(value): value for value in model.graph.inputs}
        self._encoded: dict[int, dict[str, ir.Value]] = {}
        lengths = engine.modality.lengths
        self._max_tokens = lengths.most
        self._tokens = None
        for item in engine.bundle.manifest.inputs:
            if (axis := item.growing_axis) and self._tokens is None:
                width = Term(self._build, self._inputs[item.name]).op(
                    "Shape", start=axis, end=axis + 1
                )
                self._tokens = width.op("Add", [lengths.step - lengths.first]).op(
                    "Div", [lengths.step]
                )

    def draws(self, method: Method, views: Sequence[str]) -> DrawNodes:
        members = [Term(self._build, self._head(graph, method)) for graph in method.head.graphs]
        if SAMPLERS[method.head.sampler].random:
            samples = _joined([each.part(1, 1) for each in members])
            noise_free = _joined([each.part(1, 0, 1) for each in members])
        else:
            samples = noise_free = _joined(members)
        return DrawNodes(samples, noise_free.mean(1), {view: self.view(view) for view in views})

    def view(self, view: str) -> Term:
        if view == INPUT:
            inputs = {name: Term(self._build, value) for name, value in self._inputs.items()}
            return statistics_term(self._prepare.statistics, inputs)
        return Term(self._build, self._feature(0, self._bundle.manifest.encoders[0].views[view]))

    def _head(self, graph: HeadGraph, method: Method) -> ir.Value:
        feed = {name: self._feature(graph.encoder, name) for name in graph.inputs}
        for noise in graph.noise:
            feed[noise.input] = noise_value(
                self._build, noise, method, self._tokens, self._max_tokens
            )
        outputs = splice(self._model, self._bundle.graph(graph.file), feed)
        if graph.file == self._plain.head.graphs[0].file:
            # Its views are of the noise-free draw, whichever method it runs for.
            offered = graph.outputs if method is self._plain else graph.outputs[1:]
            self._encoder(0).update({name: outputs[name] for name in offered})
        return outputs[graph.outputs[0]]

    def _feature(self, encoder: int, name: str) -> ir.Value:
        known = self._encoder(encoder)
        if name not in known:
            self._head(self._plain.head.graphs[0], self._plain)
        return known[name]

    def _encoder(self, encoder: int) -> dict[str, ir.Value]:
        if encoder not in self._encoded:
            known = self._encoded[encoder] = dict(self._inputs)
            for stage in self._bundle.manifest.encoders[encoder].stages:
                known |= splice(self._model, self._bundle.graph(stage.file), known)
        return self._encoded[encoder]


def _joined(members: Sequence[Term]) -> Term:
    first, *others = members
    return first.op("Concat", *others, axis=1) if others else first


def splice(
    model: ir.Model,
    stored: StoredGraph,
    inputs: Mapping[str, ir.Value],
    shared: dict[str, ir.Value] | None = None,
) -> dict[str, ir.Value]:
    """Append a stored graph, fed by `inputs`. Returns its outputs, by their stored names.

    Graphs that are given the same `shared` keep one copy of each weight, by its stored name.
    """
    part = load_graph(stored)
    passes.InlinePass()(part)
    graph, prefix = part.graph, f"{Path(stored.name).stem}/"
    output_names = [name_of(value) for value in graph.outputs]
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[name_of(value)], replace_graph_outputs=True)
    outputs = dict(zip(output_names, graph.outputs, strict=True))
    graph.inputs.clear()
    graph.outputs.clear()
    for name, weight in list(graph.initializers.items()):
        if shared is not None and shared.setdefault(name, weight) is not weight:
            weight.replace_all_uses_with(shared[name])
            del graph.initializers[name]
    _rename(graph, prefix)

    for weight in list(graph.initializers.values()):
        del graph.initializers[name_of(weight)]
        model.graph.register_initializer(weight)
    nodes = list(graph)
    graph.remove(nodes)
    model.graph.extend(nodes)
    for domain, version in graph.opset_imports.items():
        model.opset_imports[domain] = max(version, model.opset_imports.get(domain, 0))
    model.ir_version = max(model.ir_version, part.ir_version)
    return outputs


def _rename(graph: ir.Graph, prefix: str) -> None:
    """Free sizes too: ONNX Runtime takes sizes of one name to be equal, and shares their memory."""
    nodes = list(graph.all_nodes())
    values = [value for node in nodes for value in node.outputs]
    for each in (graph, *graph.subgraphs()):
        values += [*each.inputs, *each.initializers.values()]
    for node in nodes:
        node.name = prefix + node.name if node.name else None
    for value in dict.fromkeys(values):
        if value.name:
            value.name = prefix + value.name
        if value.shape is not None:
            value.shape = ir.Shape([_renamed_size(size, prefix) for size in value.shape])


def _renamed_size(size: int | ir.SymbolicDim, prefix: str) -> int | str | None:
    if isinstance(size, int):
        return size
    if size.value is None or size.value in _SHARED_SIZES:
        return size.value
    return prefix + size.value
