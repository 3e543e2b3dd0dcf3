"""Making a head compute many draws in one call.

Each row's features are repeated once per draw along their batch axis, so the model's own
operations see an ordinary, larger batch. Only the sites and the outputs know of the draws.
"""

from collections.abc import Collection
from typing import Literal

import onnx_ir as ir

from edgeuq.graph.edit import Builder, name_of, operand, prune
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.sites import Mark, marked
from edgeuq.uncertainty.samplers import Noise

SAMPLES = "samples"


def add_draws(head: ir.Model, sampled: Collection[str], shapes: Shapes) -> tuple[Noise, ...]:
    """Give the head one mask input per site, and an output of [batch, draws, outputs]."""
    graph = head.graph
    sites = {node: mark for node, mark in marked(graph).items() if mark.name in sampled}
    noise = tuple(_noise(i, node, mark, shapes) for i, (node, mark) in enumerate(sites.items()))
    features = list(graph.inputs)
    masks = [_mask_input(each) for each in noise]
    graph.inputs.extend(masks)

    build = Builder(graph)
    build.before = graph[0]
    draws = build("Shape", masks[0], start=0, end=1) if masks else build.constant([1])
    if masks:
        for value in (value for node in graph for value in node.outputs if value.shape is not None):
            value.shape = ir.Shape("repeated" if _is_batch(d) else d for d in value.shape or ())
        repeated = {_repeat(build, value, draws, shapes): value for value in features}
        for node, mask, spec in zip(sites, masks, noise, strict=True):
            build.before = node
            _apply_mask(build, node, repeated.get(operand(node, 0)), mask, spec, draws, shapes)
    build.before = None
    _separate_draws(build, draws, shapes)
    prune(head)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    return noise


def _is_batch(size: int | ir.SymbolicDim) -> bool:
    return isinstance(size, ir.SymbolicDim) and size.value == "batch"


def _noise(number: int, site: ir.Node, mark: Mark, shapes: Shapes) -> Noise:
    output = site.outputs[0]
    shape: list[int | Literal["tokens"]] = [
        1 if mark.channels and position > 1 else axis if isinstance(axis, int) else "tokens"
        for position, axis in enumerate(shapes.axes(output))
        if axis != "batch"
    ]
    return Noise(
        input=f"mask.{number}",
        key=mark.name,
        shape=tuple(shape),
        rate=mark.rate,
        spare_tokens=shapes.spare_tokens(output),
    )


def _mask_input(noise: Noise) -> ir.Value:
    sizes = [f"{noise.input}.tokens" if size == "tokens" else size for size in noise.shape]
    return ir.val(noise.input, ir.DataType.FLOAT, ["draws", *sizes])


def _repeat(build: Builder, feature: ir.Value, draws: ir.Value, shapes: Shapes) -> ir.Value:
    axis, rank = shapes.axes(feature).index("batch"), len(shapes.axes(feature))
    uses = list(feature.uses())
    copies = _concat(build, [1] * (axis + 1), draws, [1] * (rank - axis - 1))
    expanded = build("Expand", build("Unsqueeze", feature, [axis + 1]), copies)
    repeated = build("Reshape", expanded, _shape_with(build, feature, feature, shapes, [-1]))
    for node, position in uses:
        node.replace_input_with(position, repeated)
    return repeated


def _apply_mask(
    build: Builder,
    site: ir.Node,
    feature: ir.Value | None,
    mask: ir.Value,
    noise: Noise,
    draws: ir.Value,
    shapes: Shapes,
) -> None:
    """`feature` is the site's input before it was repeated, if the encoder gives it."""
    output, source = site.outputs[0], feature or operand(site, 0)
    axis, rank = shapes.axes(output).index("batch"), len(shapes.axes(output))
    for position, size in enumerate(noise.shape):
        if size == "tokens":
            own_axis = position + (position >= axis)
            length = build("Shape", source, start=own_axis, end=own_axis + 1)
            mask = build("Slice", mask, [0], length, [position + 1])
    if axis:
        order = [*range(1, axis + 1), 0, *range(axis + 1, rank)]
        mask = build("Unsqueeze", build("Transpose", mask, perm=order), [axis])
    if (dtype := shapes.dtype(output)) not in (None, ir.DataType.FLOAT):
        mask = build("Cast", mask, to=int(dtype or 0))
    if feature is not None:  # broadcasting repeats it for free
        by_draw = build("Unsqueeze", feature, [axis + 1])
    else:
        by_draw = build("Reshape", source, _shape_with(build, source, output, shapes, [-1], draws))
    flat = _shape_with(build, source, output, shapes, [-1])
    site.replace_input_with(0, build("Reshape", build("Mul", by_draw, mask), flat))


def _separate_draws(build: Builder, draws: ir.Value, shapes: Shapes) -> None:
    outputs = build.graph.outputs
    for position, value in enumerate(outputs):
        name, width = name_of(value), shapes.sizes(value)[0][1]
        result = build("Reshape", value, _concat(build, [-1], draws, [width]))
        if position:  # a view is read with dropout off, which is the first draw
            result = build("Gather", result, 0, axis=1)
        value.name = f"{name}.repeated"
        result.name = name if position else SAMPLES
        result.dtype = ir.DataType.FLOAT
        result.shape = ir.Shape(["batch", width] if position else ["batch", "draws", width])
        outputs[position] = result


def _shape_with(
    build: Builder, value: ir.Value, like: ir.Value, shapes: Shapes, *batch: list[int] | ir.Value
) -> ir.Value:
    """The shape of `value`, which is laid out as `like`, with `batch` for its batch axis."""
    parts: list[list[int] | ir.Value] = []
    for position, axis in enumerate(shapes.axes(like)):
        if axis == "batch":
            parts += batch
        elif isinstance(axis, int):
            parts.append([axis])
        else:
            parts.append(build("Shape", value, start=position, end=position + 1))
    return _concat(build, *parts)


def _concat(build: Builder, *parts: list[int] | ir.Value) -> ir.Value:
    if all(isinstance(part, list) for part in parts):
        return build.constant([n for part in parts if isinstance(part, list) for n in part])
    return build("Concat", *(p for p in parts if isinstance(p, ir.Value) or p), axis=0)
