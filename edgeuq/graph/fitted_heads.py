"""The graphs of fitted heads. Each centres its features, and gives [batch, draws, outputs]."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.bundle import HeadGraph, content_name
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder
from edgeuq.uncertainty.samplers import Noise

_OUTPUT, _NOISE = "fitted.samples", "fitted.noise"

# Every matrix below holds its bias as its last row.


@dataclass(frozen=True, kw_only=True, eq=False)
class NormalLayer:
    """A linear layer whose weights are independent Gaussians, between two changes of basis.

    A row's outputs are then Gaussian too, so they are drawn directly: one number for each
    output, where drawing the weights would take one for each weight.
    """

    centre: Array  # [features]
    axes: Array  # [features, axes]
    weights: Array  # [axes + 1, outputs]
    variances: Array  # [axes + 1, outputs], along the rows of `rotation`
    rotation: Array  # [outputs, outputs]


@dataclass(frozen=True, kw_only=True, eq=False)
class Networks:
    """For each member, a linear layer plus a hidden layer of tanh units."""

    centre: Array  # [features]
    linear: Array  # [members, features + 1, outputs]
    hidden: Array  # [members, features + 1, units]
    readout: Array  # [members, units, outputs]
    softplus: bool = False


def head_graph(
    method: str, head: NormalLayer | Networks, inputs: Mapping[str, tuple[int, ...]]
) -> tuple[HeadGraph, bytes]:
    """`inputs` gives one row's shape for each value that the features are joined from."""
    values = [ir.val(name, ir.DataType.FLOAT, ["batch", *shape]) for name, shape in inputs.items()]
    graph = ir.Graph(values, [], nodes=[], opset_imports={"": OPSET}, name=method)
    build = Builder(graph)
    joined = build("Concat", *(build("Flatten", value) for value in values), axis=1)
    features = build("Sub", joined, _single(head.centre))
    noise: tuple[Noise, ...] = ()
    if isinstance(head, NormalLayer):
        members, widest = 1, head.weights.shape[1]
        noise = (Noise(input=_NOISE, key=method, shape=(widest,)),)
        graph.inputs.append(ir.val(_NOISE, ir.DataType.FLOAT, ["draws", widest]))
        result = _normal_layer(build, features, graph.inputs[-1], head)
    else:
        members, widest = len(head.readout), len(head.readout) * max(head.readout.shape[1:])
        result = _networks(build, features, head)
    result.name, result.dtype = _OUTPUT, ir.DataType.FLOAT
    graph.outputs.append(result)
    content = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
    described = HeadGraph(
        file=content_name(method, content, ".onnx"),
        inputs=tuple(inputs),
        outputs=(_OUTPUT,),
        widest=max(widest, len(head.centre)),
        work=0.0,
        noise=noise,
        members=members,
    )
    return described, content


def _normal_layer(
    build: Builder, features: ir.Value, noise: ir.Value, head: NormalLayer
) -> ir.Value:
    along = build("MatMul", features, _single(head.axes))
    mean = build("Unsqueeze", _affine(build, along, head.weights), [1])
    variance = _affine(build, build("Mul", along, along), head.variances)
    offsets = build("Mul", build("Unsqueeze", build("Sqrt", variance), [1]), noise)
    if not np.array_equal(head.rotation, np.eye(len(head.rotation))):
        offsets = build("MatMul", offsets, _single(head.rotation))
    return build("Add", mean, offsets)


def _networks(build: Builder, features: ir.Value, head: Networks) -> ir.Value:
    def by_member(matrices: Array) -> ir.Value:
        side_by_side = _affine(build, features, np.concatenate(list(matrices), axis=1))
        return build("Reshape", side_by_side, [-1, len(matrices), matrices.shape[2]])

    units = build("Transpose", build("Tanh", by_member(head.hidden)), perm=[1, 0, 2])
    bend = build("Transpose", build("MatMul", units, _single(head.readout)), perm=[1, 0, 2])
    result = build("Add", by_member(head.linear), bend)
    return build("Softplus", result) if head.softplus else result


def _affine(build: Builder, value: ir.Value, matrix: Array) -> ir.Value:
    return build("Gemm", value, _single(matrix[:-1]), _single(matrix[-1]))


def _single(array: Array) -> Array:
    return np.ascontiguousarray(array, np.float32)
