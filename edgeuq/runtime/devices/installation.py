"""Importing ONNX Runtime, whose wheels overwrite each other when two are installed."""

import functools
import importlib.util
import os
import re
from pathlib import Path
from typing import Any

from edgeuq.errors import DeviceError, first_line, needs_extra

_FATAL_ONLY = 4  # every failure also comes as an exception, which edgeuq explains
_OLDEST = (1, 22)


@functools.cache
def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        with needs_extra("cpu", "Running a model", DeviceError):
            import onnxruntime
        onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            wheel_conflict()
            or f"ONNX Runtime is installed but does not load: {first_line(error)}. In your edgeuq "
            'checkout, run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[cpu]"'
        ) from error
    refuse_if_too_old(onnxruntime.__version__)
    return onnxruntime


def refuse_if_too_old(version: str) -> None:
    """pip checks only the extras, and a board's maker often supplies the wheel instead."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise DeviceError(
            f"ONNX Runtime {version} is too old: before {oldest}, its attention gives wrong "
            f'answers for a batch of texts. Run pip install "onnxruntime>={oldest}", or for a GPU '
            f"install a build of onnxruntime-gpu {oldest} or later."
        )


def wheel_conflict() -> str | None:
    """What is wrong and how to repair it, if several wheels provide `onnxruntime`."""
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None:
        return None
    return conflict_in(Path(spec.origin).parent.parent)


def conflict_in(site_packages: Path) -> str | None:
    names = sorted(
        record.parent.name.split("-")[0].replace("_", "-")
        for record in site_packages.glob("onnxruntime*.dist-info/RECORD")
        if b"\nonnxruntime/__init__.py," in b"\n" + record.read_bytes()
    )
    if len(names) < 2:
        return None
    extra = "cuda" if "onnxruntime-gpu" in names else "cpu"
    return (
        f"{' and '.join(names)} are both installed, and overwrite each other's files. In your "
        f'edgeuq checkout, run: pip uninstall -y {" ".join(names)} && pip install ".[{extra}]"'
    )
