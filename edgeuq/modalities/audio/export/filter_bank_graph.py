"""The filter bank as an ONNX graph, for a pack's reader, who has no NumPy.

It stays apart from the model's graphs, so that no reduced precision reaches it.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import IR_VERSION, OPSET, Builder
from edgeuq.modalities.audio.filter_bank import LEAST_ENERGY, FilterBank
from edgeuq.runtime.devices.installation import onnxruntime

_INPUT, _OUTPUT = "waveform", "input_values"


def filter_bank_graph(bank: FilterBank, rate: int) -> bytes:
    """From [batch, samples], of at least one window, to [batch, frames, bands]."""
    waveform = ir.val(_INPUT, ir.DataType.FLOAT, ["batch", "samples"])
    graph = ir.Graph([waveform], [], nodes=[], opset_imports={"": OPSET}, name="filter_bank")
    build = Builder(graph)
    # Each sample's share in each bin. The real parts come first, and both feed the same bands.
    responses = bank.spectra(np.eye(bank.window)).T
    kernels = np.concatenate([responses.real, responses.imag])[:, None].astype(np.float32)
    triangles = np.tile(bank.triangles(rate).T, (2, 1)).astype(np.float32)

    used = build("Unsqueeze", build("Slice", waveform, [0], [bank.samples], [1]), [1])
    parts = build("Transpose", build("Conv", used, kernels, strides=[bank.hop]), perm=[0, 2, 1])
    energies = build("MatMul", build("Mul", parts, parts), triangles)
    logs = build("Log", build("Max", energies, np.float32(LEAST_ENERGY)))
    filled = build(
        "Slice", build("Pad", logs, [0, 0, 0, 0, bank.frames, 0]), [0], [bank.frames], [1]
    )
    result = build("Div", build("Sub", filled, np.float32(bank.mean)), np.float32(bank.std))
    result.name, result.dtype = _OUTPUT, ir.DataType.FLOAT
    result.shape = ir.Shape(["batch", bank.frames, bank.bands])
    graph.outputs.append(result)
    content: bytes = ir.to_proto(ir.Model(graph, ir_version=IR_VERSION)).SerializeToString()
    return content


def open_graph(content: bytes) -> Callable[[Array], Array]:
    """As a function of one clip, and with no options, as a reader would open it."""
    session = onnxruntime().InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda clip: session.run([_OUTPUT], {_INPUT: clip[None]})[0][0]
