"""A spectrogram that a model computes itself: made exact, and kept from reduced precisions.

ONNX Runtime's STFT loses two digits where its size is no power of two, and a log magnifies that
in every quiet band. A convolution with the Fourier basis keeps them, and any device has one.
"""

import numpy as np
import onnx_ir as ir

from edgeuq.graph.edit import Builder, constant_of, downstream, operand, prune, take_over
from edgeuq.graph.shapes import Shapes
from edgeuq.graph.structure import EXACT, weighted_layers

_LARGEST_BASIS = 512  # 1 MB. Above it, a power of two is left to the fast transform


def prepare_spectra(model: ir.Model, shapes: Shapes) -> int:
    """Returns how many transforms there were."""
    graph = model.graph
    transforms = [node for node in graph if node.op_type == "STFT"]
    for node in transforms:
        for each in _front_end(graph, node):
            each.metadata_props[EXACT] = ""
        before = set(graph)
        _as_convolution(graph, node, shapes)
        for each in set(graph) - before:
            each.metadata_props[EXACT] = ""
    if transforms:
        prune(model)
    return len(transforms)


def _front_end(graph: ir.Graph, transform: ir.Node) -> list[ir.Node]:
    """The nodes up to the log, with any mel bank: energies span more than int8 or fp16 can hold."""
    reached = downstream(graph, transform.outputs)
    nodes = [node for node in graph if node.outputs[0] in reached]
    layers = [nodes.index(node) for node in weighted_layers(graph) if node.outputs[0] in reached]
    early = nodes[: layers[:2][-1]] if layers else []
    logs = [at for at, node in enumerate(early) if node.op_type == "Log"]
    return early[: logs[-1] + 1] if logs else []


def _as_convolution(graph: ir.Graph, node: ir.Node, shapes: Shapes) -> None:
    signal, hop = operand(node, 0), constant_of(node.inputs[1])
    window, stated = (*node.inputs[2:], None, None)[:2]
    length = constant_of(stated)
    size = (
        shapes.axes(window)[0] if window is not None else None if length is None else length.item()
    )
    is_real = shapes.axes(signal)[2:] == (1,) and shapes.dtype(signal) == ir.DataType.FLOAT
    if hop is None or not is_real or not isinstance(size, int):
        return
    if size > _LARGEST_BASIS and size.bit_count() == 1:
        return
    waves = (np.fft.rfft if node.attributes.get_int("onesided", 1) else np.fft.fft)(np.eye(size)).T
    basis = np.stack([waves.real, waves.imag], axis=1).reshape(-1, 1, size).astype(np.float32)
    build = Builder(graph)
    build.before = node
    kernels = basis if window is None else build("Mul", basis, window)
    by_channel = build("Transpose", signal, perm=[0, 2, 1])
    parts = build("Conv", by_channel, kernels, strides=[int(hop.item())])
    by_frame = build("Transpose", parts, perm=[0, 2, 1])
    take_over(node.outputs[0], build("Reshape", by_frame, [0, 0, len(waves), 2]))
