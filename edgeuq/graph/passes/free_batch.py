"""Freeing a batch size that an exporter wrote into a graph's constants.

Which of the 1s in `Reshape(x, [1, 1, 64])` is the batch cannot be read off. So the graph is run on
a batch of the saved size, and then node by node on one of twice that, which shows for each tensor
where the added rows lie. The export's checks then judge the result.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import IR_VERSION, Builder, constant_of, name_of, operand, operands
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session

_STATE_INPUTS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}


def free_batch(model: ir.Model, saved: Mapping[str, Array], doubled: Mapping[str, Array]) -> None:
    """`saved` is a feed of the saved size. `doubled` has the same rows, and then as many others."""
    graph, build = model.graph, Builder(model.graph)
    small, large = _Values(model, saved), _Values(model, doubled)

    def grown_axis(value: ir.Value) -> int | None:
        pairs = enumerate(zip(np.shape(small[value]), np.shape(large[value]), strict=True))
        return next((axis for axis, (one, two) in pairs if two == 2 * one > 0), None)

    def widen(node: ir.Node, positions: Sequence[int], like: ir.Value, axis: int) -> None:
        """Repeat the inputs that were saved with one row, such as a class token."""
        for position in positions:
            value = node.inputs[position] if position < len(node.inputs) else None
            if value is not None and value.name and large[value].shape[axis] == 1:
                rows = build("Shape", like, start=axis, end=axis + 1)
                here = (np.arange(large[value].ndim) == axis).astype(np.int64)
                shape = build("Max", build("Mul", rows, here), [1])
                node.replace_input_with(position, build("Expand", value, shape))

    for node in list(graph):
        build.before = node
        if node.op_type == "Concat":
            grown = [(v, axis) for v in operands(node) if (axis := grown_axis(v)) is not None]
            joined = node.attributes.get_int("axis", 0) % small[node.outputs[0]].ndim
            if grown and grown[0][1] != joined:
                widen(node, range(len(node.inputs)), *grown[0])
        elif node.op_type in _STATE_INPUTS and grown_axis(operand(node, 0)) == 1:
            widen(node, _STATE_INPUTS[node.op_type], operand(node, 0), 1)
        elif node.op_type == "Resize" and len(node.inputs) == 4 and "axes" not in node.attributes:
            if grown_axis(operand(node, 0)) == 0:
                sizes = build("Slice", node.inputs[3], [1], [small[operand(node, 0)].ndim])
                rows = build("Shape", node.inputs[0], start=0, end=1)
                node.replace_input_with(3, build("Concat", rows, sizes, axis=0))
        elif node.op_type == "Reshape" and (axis := grown_axis(operand(node, 0))) is not None:
            source, shape = operand(node, 0), operand(node, 1)
            if np.array_equal(small[shape], large[shape]):
                outer = _values_before_rows(small[source], large[source], axis)
                at = _axis_of_rows(
                    small[node.outputs[0]].shape, outer, len(next(iter(saved.values())))
                )
                _free_reshape(build, node, small[shape], at, axis, small[source].shape[axis])


def _values_before_rows(small: Array, large: Array, axis: int) -> int:
    """The product of the sizes that come before the batch, which `axis` may hold some of."""
    size, outer = small.shape[axis], math.prod(small.shape[:axis])
    for folded in (each for each in range(1, size + 1) if size % each == 0):
        first = large.reshape(outer * folded, 2, -1)[:, 0].ravel()
        if np.allclose(first, small.ravel(), rtol=1e-3, atol=1e-4):
            return outer * folded
    return outer


def _axis_of_rows(sizes: Sequence[int], outer: int, rows: int) -> int:
    for axis, size in enumerate(sizes):
        before = math.prod(sizes[:axis])
        if before == outer and size == rows:
            return axis
        if before * size > outer:
            # Between the last two axes, rows go with the first: the last holds a layer's units.
            return axis - (0 < axis == len(sizes) - 1 and before == outer)
    return len(sizes) - 1


def _free_reshape(
    build: Builder, node: ir.Node, shape: Array, at: int, source_axis: int, source_size: int
) -> None:
    if not len(shape) or shape[at] <= 0:  # it is left to be worked out, or copied
        return
    is_batch = np.arange(len(shape)) == at
    if -1 not in shape and constant_of(node.inputs[1]) is not None:
        node.replace_input_with(1, build.constant(np.where(is_batch, -1, shape)))
        return
    size = build.constant([-1])
    if -1 in shape:
        size = build("Shape", node.inputs[0], start=source_axis, end=source_axis + 1)
        size = build("Div", build("Mul", size, [int(shape[at])]), [source_size])
    node.replace_input_with(1, build("Where", is_batch, size, node.inputs[1]))


class _Values:
    """A graph's tensors for one feed, each computed when first read, as the graph then is."""

    def __init__(self, model: ir.Model, feed: Mapping[str, Array]) -> None:
        self._model = model
        self._known = {value: feed[name_of(value)] for value in model.graph.inputs}

    def __getitem__(self, value: ir.Value) -> Array:
        if (constant := constant_of(value)) is not None:
            return constant
        if value not in self._known:
            self._compute(value)
        return self._known[value]

    def _compute(self, wanted: ir.Value) -> None:
        needed, nodes = {wanted}, list[ir.Node]()
        for node in reversed(self._model.graph):
            if any(each in needed and each not in self._known for each in node.outputs):
                nodes.insert(0, node)
                needed.update(operands(node))
        results = [each for node in nodes for each in node.outputs if each.name]
        feed = {name_of(each): np.asarray(self[each]) for each in needed.difference(results)}
        make = onnx.helper
        inputs = [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(array.dtype), None)
            for name, array in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name_of(each)) for each in results]
        part = make.make_model(
            make.make_graph(list(map(ir.serde.serialize_node, nodes)), "part", inputs, outputs),
            opset_imports=[make.make_opsetid(*each) for each in self._model.opset_imports.items()],
            ir_version=max(self._model.ir_version, IR_VERSION),
        )
        session = Session(
            part.SerializeToString(), find_device("cpu"), 1, tuning=Tuning(optimise=False)
        )
        self._known.update(
            zip(results, session.run(feed, list(map(name_of, results))), strict=True)
        )
