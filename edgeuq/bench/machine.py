"""The hardware and the libraries behind a timing. Nothing here names the host or its user."""

import contextlib
import os
import platform
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from edgeuq.bench.results import Machine
from edgeuq.runtime.devices.cores import usable_cores
from edgeuq.runtime.devices.discovery import onnxruntime
from edgeuq.version import VERSION


def describe_machine() -> Machine:
    versions = {
        "edgeuq": VERSION,
        "python": platform.python_version(),
        "onnxruntime": onnxruntime().__version__,
    }
    for package in ("numpy", "tokenizers", "openvino", "onnxruntime-ep-webgpu"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Machine(
        processor=_processor(),
        cores=usable_cores(),
        memory_bytes=_memory(),
        gpus=_answer("nvidia-smi", "--query-gpu=name", "--format=csv,noheader"),
        system=f"{platform.system()} {platform.machine()}",
        versions=versions,
    )


def proc_field(file: str, name: str) -> str | None:
    """The first `name: value` line of a file under Linux's /proc."""
    with contextlib.suppress(OSError):
        for line in Path("/proc", file).read_text(errors="replace").splitlines():
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None


def _processor() -> str:
    if sys.platform == "darwin":
        name: str | None = "".join(_answer("sysctl", "-n", "machdep.cpu.brand_string"))
    else:  # ARM boards name the board, not the processor
        name = proc_field("cpuinfo", "model name") or proc_field("cpuinfo", "Model")
    return name or platform.processor() or platform.machine()


def _memory() -> int | None:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return None


def _answer(*command: str) -> tuple[str, ...]:
    """The lines that a program prints; none where it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(done.stdout.strip().splitlines())
