"""Writing fixed scales into a graph. A row's levels depend on no other row, and on no padding."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import CONTRIB, Builder, name_of, operand, prune, take_over
from edgeuq.graph.int8.attention import join_attention
from edgeuq.graph.int8.layers import Layer, as_layer
from edgeuq.graph.int8.ranges import Grid
from edgeuq.graph.int8.static import KEEPS_LEVELS, FixedScales, IntegerWeights

_LARGEST_BIAS = 2**30  # in levels, which leaves the rest of an int32 to the sum
_LEVELS = ".levels"  # after the name of a kept value, which they stand for


def apply_scales(model: ir.Model, scales: FixedScales, chosen: Collection[str]) -> None:
    """The `chosen` layers multiply integers, and levels pass straight between convolutions."""
    rewriter = _Rewriter(model.graph, scales)
    for node in list(model.graph):
        name, rewriter.build.before = node.outputs[0].name, node
        if name in chosen and (layer := as_layer(node)):
            rewrite = rewriter.convolution if layer.is_convolution else rewriter.product
            rewrite(layer, scales.weights[name_of(node.outputs[0])])
        elif not all(value is not None and value.name in rewriter.exact for value in node.inputs):
            continue
        elif node.op_type == "Add" and name in scales.outlets:
            rewriter.sum(node)
        elif node.op_type in KEEPS_LEVELS and name in scales.grids:
            rewriter.passing(node)
    prune(model)
    join_attention(model.graph, scales.masks)
    prune(model)


def expose_levels(graph: ir.Graph, kept: Collection[str]) -> None:
    """Put each kept value back on the rows' way, as its levels in floats, for a cut there."""
    build, values = Builder(graph), ir.convenience.create_value_mapping(graph)
    for name in kept:
        if (levels := values.get(name + _LEVELS)) is None:
            continue
        uses = list(levels.uses())
        build.before = next(node for node in graph if levels in node.inputs)
        if name in values:  # which only a view reads
            values[name].name = f"{name}.restored"
        floats = build("DequantizeLinear", levels, np.float32(1), np.uint8(0))
        floats.name = name
        again = build("QuantizeLinear", floats, np.float32(1), np.uint8(0))
        for node, position in uses:
            node.replace_input_with(position, again)


class _Rewriter:
    def __init__(self, graph: ir.Graph, scales: FixedScales) -> None:
        self.build = Builder(graph)
        self.exact: set[str] = set()  # values whose levels are known, or cost nothing to find
        self._scales = scales
        self._values = ir.convenience.create_value_mapping(graph)
        self._levels: dict[str, ir.Value] = {}

    def product(self, layer: Layer, weights: IntegerWeights) -> None:
        levels, grid = self._read(layer.source)
        matrix = np.ascontiguousarray(weights.levels.T)
        arguments = (levels, matrix, np.float32(1), weights.scales, grid.zero, None, weights.bias)
        take_over(layer.result, self.build("MatMulIntegerToFloat", *arguments, domain=CONTRIB))

    def convolution(self, layer: Layer, weights: IntegerWeights) -> None:
        starts_chain = name_of(layer.source) not in self.exact
        levels, source = self._read(layer.source)
        outlet, target = self._outlet(layer.node)
        # Pruning can leave a filter of nearly nothing, whose bias would not fit in its levels.
        scales = np.maximum(weights.scales, np.abs(weights.bias) / _LARGEST_BIAS)
        shrunk = (weights.scales / scales).reshape(-1, *[1] * (weights.levels.ndim - 1))
        filters = np.rint(weights.levels * shrunk).astype(np.int8, order="C")
        if starts_chain and layer.groups == 1:
            levels, filters = self._in_fours(levels, filters)
        result = self.build(
            "QLinearConv",
            *(levels, np.float32(1), source.zero, filters),
            *(scales / target.steps(len(scales)), np.zeros(len(scales), np.int8)),
            *(np.float32(1), target.zero),
            np.rint(weights.bias / scales).astype(np.int32),
            domain="",
            **layer.node.attributes,
        )
        self._write(outlet, result)

    def sum(self, node: ir.Node) -> None:
        sides = [self._read(operand(node, side)) for side in (0, 1)]
        outlet, target = self._outlet(node)
        arguments = [each for levels, grid in sides for each in (levels, grid.step, grid.zero)]
        result = self.build("QLinearAdd", *arguments, target.step, target.zero, domain=CONTRIB)
        self._write(outlet, result)

    def passing(self, node: ir.Node) -> None:
        levels, _ = self._read(operand(node, 0))
        if node.op_type == "Identity":  # it may mark a site of dropout, and so has to stay
            self.exact.add(name_of(node.outputs[0]))
        else:
            result = self.build(node.op_type, levels, domain=node.domain, **node.attributes)
            self._write(name_of(node.outputs[0]), result)

    def _in_fours(self, levels: ir.Value, filters: Array) -> tuple[ir.Value, Array]:
        """x86's direct kernel takes channels in fours, so RGB gets a fourth that has no weight."""
        outputs, channels, *window = filters.shape
        if channels % 4 != 3:
            return levels, filters
        widened = np.concatenate([filters, np.zeros((outputs, 1, *window), np.int8)], axis=1)
        return self.build("Gather", levels, [*range(channels), 0], axis=1), widened

    def _outlet(self, node: ir.Node) -> tuple[str, Grid]:
        name = self._scales.outlets[name_of(node.outputs[0])]
        return name, self._scales.grids[name]

    def _read(self, value: ir.Value) -> tuple[ir.Value, Grid]:
        name = name_of(value)
        grid = self._scales.grids[name]
        if name not in self._levels:
            self._levels[name] = grid.quantise(self.build, value)
            self.exact.add(name)
        return self._levels[name], grid

    def _write(self, name: str, levels: ir.Value) -> None:
        take_over(self._values[name], self._scales.grids[name].restore(self.build, levels))
        if name in self._scales.kept:
            levels.name = name + _LEVELS
        self.exact.add(name)
        self._levels[name] = levels
