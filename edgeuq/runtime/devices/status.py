"""Finding out which devices really work on this machine."""

from dataclasses import dataclass

import numpy as np

from edgeuq.errors import EdgeuqError
from edgeuq.runtime.devices.discovery import find_device, known_providers
from edgeuq.runtime.devices.session import Session

# The ONNX graph y = MatMul(x, x) for a 2 x 2 float x, serialised: `onnx` is not on the device.
_SQUARE = (
    b'\x08\x08:<\n\x11\n\x01x\n\x01x\x12\x01y"\x06MatMul\x12\x01gZ\x13\n\x01x\x12\x0e\n\x0c\x08'
    b"\x01\x12\x08\n\x02\x08\x02\n\x02\x08\x02b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x00\n\x00"
    b"B\x02\x10\x12"
)


@dataclass(frozen=True)
class DeviceStatus:
    """Whether one kind of device works on this machine."""

    name: str  # as `--device` takes it
    provider: str  # ONNX Runtime's name for it
    problem: str | None  # why it does not work, with the remedy; None if it does


def devices() -> list[DeviceStatus]:
    """Each kind of device, tried by running a small graph on it."""
    return [
        DeviceStatus(kind, provider.name, _problem(kind))
        for kind, provider in known_providers().items()
    ]


def _problem(kind: str) -> str | None:
    try:
        Session(_SQUARE, find_device(kind), 1).run({"x": np.eye(2, dtype=np.float32)}, ["y"])
    except EdgeuqError as error:
        return str(error)
    return None
