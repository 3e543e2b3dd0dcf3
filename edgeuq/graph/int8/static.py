"""Static quantization: which values become integers, on what grids, with what weights."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import constant_of, downstream, name_of, only_reader, operand
from edgeuq.graph.int8.attention import plain_masks
from edgeuq.graph.int8.layers import (
    PRODUCT_LEVELS,
    Layer,
    as_layer,
    compensated,
    per_channel,
)
from edgeuq.graph.int8.ranges import Feed, Grid, choose_grid, observe
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import marked
from edgeuq.graph.structure import weighted_layers

KEEPS_LEVELS = ("Identity", "MaxPool")  # whose results lie on the grid of their inputs
_HEADROOM = 2.0  # for rows of numbers, which no format bounds as it does pixels


@dataclass(frozen=True)
class IntegerWeights:
    """A layer's result is `(levels of its source - zero) * levels * scales + bias`."""

    levels: Array  # laid out as `Layer.weight`
    scales: Array  # one an output
    bias: Array


@dataclass(frozen=True)
class FixedScales:
    """Everything is named by a value, so that it fits any copy of the graph."""

    grids: Mapping[str, Grid]
    weights: Mapping[str, IntegerWeights]  # by the output of the layer's node
    outlets: Mapping[str, str]  # for a convolution or a sum, the value that its levels stand for
    # Layers that are integers together or not at all: products of one source, or a convolution.
    units: Sequence[tuple[str, ...]]
    kept: Collection[str]  # values at which the graph may be cut later
    masks: Mapping[str, str | None]  # as `plain_masks` gives them


def fixable_layers(graph: ir.Graph, sampled: Collection[str], unbounded: bool) -> list[Layer]:
    """Not the last layer, nor any after sampled dropout, whose ranges the examples do not show.

    With `unbounded` rows, a product is fixed only after a normalisation: a scale for each row
    costs it little, and follows numbers of any size.
    """
    sites = [node.outputs[0] for node, mark in marked(graph).items() if mark.name in sampled]
    noisy = downstream(graph, sites)
    norms = [node.outputs[0] for node in graph if node.op_type == "LayerNormalization"]
    normalised = downstream(graph, norms)
    return [
        layer
        for layer in filter(None, map(as_layer, weighted_layers(graph)[:-1]))
        if layer.source not in noisy
        and (not unbounded or layer.is_convolution or layer.source in normalised)
    ]


def fix_scales(
    model: ir.Model,
    shapes: Shapes,
    layers: Sequence[Layer],
    feeds: Iterable[Feed],
    rows: int,
    scratch: Path,
    *,
    kept: Collection[str],
    unbounded: bool,
    longest: int,
) -> FixedScales:
    owners, outlets = _integer_values(model.graph, layers, shapes, kept)
    readers: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in layers:
        readers[owners[layer.source]].append(layer)
    of_products = {each.source for each in layers if not each.is_convolution}
    axes = {value: -1 if value in of_products else 1 for value in owners}
    windowed = [each for each in layers if each.groups == 1 and each.weight[0, 0].size > 1]
    seen, windows = observe(model, shapes, axes, windowed, feeds, rows, scratch)

    # The factors of a product's source cost one Mul. A convolution's outlet has them for free,
    # if only other convolutions read it.
    alone = {outlets[each.node] for each in layers if each.is_convolution}
    nodes = {each.node for each in layers if each.is_convolution}
    for value, owner in owners.items():
        others = (node for node in value.consumers() if node not in nodes)
        if value.name in kept or any(
            node.outputs[0] not in owners or node.op_type not in KEEPS_LEVELS for node in others
        ):
            alone.discard(owner)
    ceilings = {outlet: _ceiling(outlet.producer()) or np.inf for outlet in outlets.values()}
    grids = {
        owner: choose_grid(
            seen[name_of(owner)],
            readers[owner],
            smooth=bool(readers[owner])
            and (owner in of_products or (owner in alone and ceilings[owner] == np.inf)),
            headroom=_HEADROOM if unbounded else 1,
            ceiling=ceilings.get(owner, np.inf),
        )
        for owner in dict.fromkeys(owners.values())
    }
    weights, units = {}, defaultdict(list)
    for layer in layers:
        name = name_of(layer.node.outputs[0])
        sample = windows.pop(layer.node, seen[name_of(layer.source)].sample)
        weights[name] = _integer_weights(layer, grids[owners[layer.source]], sample)
        units[layer.result if layer.is_convolution else layer.source].append(name)
    return FixedScales(
        {name_of(value): grids[owner] for value, owner in owners.items()},
        weights,
        {name_of(node.outputs[0]): name_of(outlet) for node, outlet in outlets.items()},
        [tuple(unit) for unit in units.values()],
        kept,
        plain_masks(model, shapes, longest, scratch),
    )


def _integer_values(
    graph: ir.Graph, layers: Sequence[Layer], shapes: Shapes, kept: Collection[str]
) -> tuple[dict[ir.Value, ir.Value], dict[ir.Node, ir.Value]]:
    """Each value that needs a grid, with the one whose grid it takes; and each node's outlet."""
    by_node = {layer.node: layer for layer in layers}
    owners: dict[ir.Value, ir.Value] = {}
    outlets: dict[ir.Node, ir.Value] = {}
    maps: set[ir.Value] = set()  # those with channels first
    for node in graph:
        layer, result = by_node.get(node), node.outputs[0]
        if layer is not None:
            owners.setdefault(layer.source, layer.source)
        if layer is not None and layer.is_convolution:
            maps.add(layer.source)
        elif not node.inputs or not maps.issuperset(node.inputs):
            continue
        elif node.op_type in KEEPS_LEVELS and len(node.outputs) == 1:
            owners[result] = owners[operand(node, 0)]
            maps.add(result)
            continue
        elif node.op_type != "Add" or any(
            shapes.sizes(operand(node, side)) != shapes.sizes(result) for side in (0, 1)
        ):
            continue
        # A grid that starts at 0 does the work of a ReLU.
        after = None if result.name in kept else only_reader(result)
        outlet = after.outputs[0] if after is not None and _ceiling(after) else result
        outlets[node] = owners[outlet] = outlet
        maps.add(outlet)
    return owners, outlets


def _ceiling(node: ir.Node | None) -> float | None:
    """The most that a ReLU gives, which is 6 for MobileNet's. None for any other node."""
    if node is None or node.op_type not in ("Relu", "Clip"):
        return None
    if node.op_type == "Relu":
        return np.inf
    limits = [constant_of(each) for each in node.inputs[1:]]
    if len(limits) != 2 or limits[0] is None or limits[1] is None or limits[0].item() != 0:
        return None
    return max(float(limits[1].item()), 0) or None


def _integer_weights(layer: Layer, grid: Grid, sample: Array) -> IntegerWeights:
    """`sample` is [places, channels], with the window's axes if the layer has one and no groups."""
    channels = sample.shape[1]
    rounded = grid.rounded(sample)
    weight = layer.weight * layer.for_each_weight(grid.steps(channels))
    levels, scales = per_channel(weight, 0, PRODUCT_LEVELS)
    if layer.groups == 1:
        matrix = (weight / scales).reshape(len(weight), -1).T
        levels = compensated(matrix, rounded.reshape(len(sample), -1)).T.reshape(weight.shape)

    def mean_result(weights: Array, inputs: Array) -> Array:
        means = inputs.mean(axis=0, dtype=np.float64)
        spread = layer.for_each_weight(means) if means.ndim == 1 else means
        result: Array = (weights * spread).reshape(len(weights), -1).sum(axis=1)
        return result

    # The bias takes up the mean error of both roundings (Nagel et al. 2019).
    error = mean_result(levels * scales, rounded) - mean_result(layer.weight, sample)
    return IntegerWeights(levels, scales.ravel(), (layer.bias - error).astype(np.float32))
