"""Finding out which devices really work on this machine."""

from dataclasses import dataclass

import numpy as np

from edgeuq.errors import EdgeuqError
from edgeuq.runtime.devices.discovery import find_device, known_providers
from edgeuq.runtime.devices.session import Session

# The ONNX graph y = Conv(MatMul(x, x), x), serialised: `onnx` is not on the device. On CUDA, the
# product needs cuBLAS and the convolution cuDNN.
_PROBE = (
    b'\x08\x08:O\n\x11\n\x01x\n\x01x\x12\x01m"\x06MatMul\n\x0f\n\x01m\n\x01x\x12\x01y"\x04Conv'
    b"\x12\x01gZ\x1b\n\x01x\x12\x16\n\x14\x08\x01\x12\x10\n\x02\x08\x01\n\x02\x08\x01\n\x02\x08\x02"
    b"\n\x02\x08\x02b\t\n\x01y\x12\x04\n\x02\x08\x01B\x04\n\x00\x10\x12"
)


@dataclass(frozen=True)
class DeviceStatus:
    """Whether one kind of device works on this machine."""

    name: str  # as `--device` takes it
    provider: str  # ONNX Runtime's name for it, or `OpenVINO`
    problem: str | None  # why it does not work, with the remedy; None if it does


def devices() -> list[DeviceStatus]:
    """Each kind of device, tried by running a small graph on it."""
    return [
        DeviceStatus(kind, provider.name, _problem(kind))
        for kind, provider in known_providers().items()
    ]


def _problem(kind: str) -> str | None:
    try:
        Session(_PROBE, find_device(kind), 1).run({"x": np.ones((1, 1, 2, 2), np.float32)}, ["y"])
    except EdgeuqError as error:
        return str(error)
    return None
