"""Finding the runtimes, and from a name such as `cuda:1` the provider that runs on it."""

import ctypes
import functools
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeuq.errors import DeviceError, EdgeuqError, OptionError, first_line, needs_extra
from edgeuq.spelling import option

_FATAL_ONLY = 4  # every failure also comes as an exception, which edgeuq explains
_OLDEST = (1, 22)
OWNS_PROCESS = threading.Event()  # in the command line. Another program keeps its own logging.

_CUDA_INSTALL = 'pip uninstall -y onnxruntime && pip install ".[cuda]" in your edgeuq checkout'
_CUDA_CHECK = (
    "From 1.27, onnxruntime-gpu needs CUDA 13, driver 580 and compute capability 7.5; for an older "
    'driver or GPU, run pip install "onnxruntime-gpu[cuda,cudnn]<1.27", and on a Jetson install '
    "the wheel that is built for its JetPack. Check that `nvidia-smi` lists the GPU and that CUDA "
    "and cuDNN are installed"
)


@functools.cache
def onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        with needs_extra("cpu", "Running a model", DeviceError):
            import onnxruntime
        quieten = onnxruntime.set_default_logger_severity
    except (ImportError, AttributeError) as error:
        raise DeviceError(
            wheel_conflict()
            or f"ONNX Runtime is installed but does not load: {first_line(error)}. In your edgeuq "
            'checkout, run: pip uninstall -y onnxruntime onnxruntime-gpu && pip install ".[cpu]"'
        ) from error
    refuse_if_too_old(onnxruntime.__version__)
    if OWNS_PROCESS.is_set():
        quieten(_FATAL_ONLY)
    return onnxruntime


@functools.cache
def openvino() -> Any:
    """Its converter reports each import to Intel, unless the package that sends is missing."""
    sender = "openvino_telemetry"
    is_hidden = sys.modules.setdefault(sender, None) is None  # type: ignore[arg-type]
    try:
        with needs_extra("openvino", "The device openvino", DeviceError):
            import openvino
    except DeviceError as error:
        raise DeviceError(f"{error}, or use {option('--device', 'cpu')}.") from error
    finally:
        if is_hidden:
            del sys.modules[sender]
    return openvino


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


@dataclass(frozen=True)
class Provider:
    name: str
    install: str
    check: str = "Check the device's driver"
    memory: str = "cpu"  # where tensors stay between the graphs
    options: dict[str, str] = field(default_factory=dict)
    exact: dict[str, str] = field(default_factory=dict)  # the options that keep fp32 whole
    backed_by: str | None = None  # the device that takes the nodes which this one cannot


PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", 'pip install ".[cpu]" in your edgeuq checkout'),
    # TF32 keeps 10 bits of each product, which breaks agreement with the CPU.
    "cuda": Provider(
        "CUDAExecutionProvider", _CUDA_INSTALL, _CUDA_CHECK, "cuda", exact={"use_tf32": "0"}
    ),
    "tensorrt": Provider(
        "TensorrtExecutionProvider",
        f"{_CUDA_INSTALL}, and install TensorRT",
        f"{_CUDA_CHECK}, and TensorRT too",
        "cuda",
        backed_by="cuda",
    ),
    "openvino": Provider(
        "OpenVINO",
        'pip install ".[openvino]" in your edgeuq checkout',
        "Upgrade openvino",
        # Left alone, OpenVINO computes in 16 bits wherever the hardware can.
        exact={"INFERENCE_PRECISION_HINT": "f32"},
    ),
    "webgpu": Provider(
        "WebGpuExecutionProvider",
        "pip install onnxruntime-ep-webgpu",
        "It needs a GPU with a Vulkan, Metal or Direct3D 12 driver",
    ),
    "coreml": Provider(
        "CoreMLExecutionProvider",
        'pip install ".[cpu]" in your edgeuq checkout, on macOS',
        options={"ModelFormat": "MLProgram"},
    ),
}


@dataclass(frozen=True)
class Device:
    kind: str
    index: int
    provider: Provider
    is_exact: bool = True  # or it may compute in 16 bits, as suits an fp16 bundle

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.index else self.kind

    @property
    def is_processor(self) -> bool:
        """Whether it is the CPU, whichever provider drives it."""
        return self.kind in ("cpu", "openvino")

    def options(self, provider: Provider | None = None) -> dict[str, str]:
        provider = provider or self.provider
        return provider.options | (provider.exact if self.is_exact else {})

    def failure(self, cause: str) -> EdgeuqError:
        return DeviceError(
            f"The device {self} did not load: {cause}. {self.provider.check}, or use "
            f"{option('--device', 'cpu')}."
        )

    def why_not_started(self) -> str:
        """Call it only once ONNX Runtime has tried, since the libraries need it as their host."""
        cause = _loader_error(self.kind) if self.provider.memory == "cuda" else None
        return cause or f"ONNX Runtime could not start {self.provider.name}"

    def attach(
        self, session_options: Any, own_options: Mapping[str, str] | None = None
    ) -> list[tuple[str, dict[str, str]]] | None:
        """The `providers` argument of a session; None for a plugin, which joins its options."""
        if plugin_devices := _plugin_devices(self.kind, self.provider.name):
            if self.index >= len(plugin_devices):
                raise self.failure(f"the provider offers only {len(plugin_devices)}")
            session_options.add_provider_for_devices([plugin_devices[self.index]], self.options())
            return None
        on_cuda = self.provider.memory == "cuda"
        if self.index and not on_cuda:
            raise self.failure(f"{self.kind} takes no number")
        if on_cuda:
            _preload_cuda_libraries()
        if self.kind == "tensorrt" and self.is_exact:  # its provider has no option for this
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        backing = [PROVIDERS[self.provider.backed_by]] if self.provider.backed_by else []
        index = {"device_id": str(self.index)} if on_cuda else {}
        first = (self.provider.name, {**self.options(), **index, **(own_options or {})})
        return [first, *((each.name, self.options(each) | index) for each in backing)]


def find_device(name: str) -> Device:
    """A device whose provider is installed. Only opening a session shows that it works."""
    match = re.fullmatch(r"([a-z0-9_]+)(?::([0-9]{1,3}))?", name.lower())
    providers = known_providers()
    if match is None or match[1] not in providers:
        raise OptionError(
            f"Unknown device {name!r}. Use auto, {', '.join(providers)}, or a numbered one "
            "such as cuda:1. `edgeuq devices` shows which work here."
        )
    device = Device(match[1], int(match[2] or 0), providers[match[1]])
    if device.kind == "openvino":
        if device.index:
            raise device.failure("openvino takes no number")
        return device
    if device.kind != "cpu" and (conflict := wheel_conflict()):
        raise DeviceError(conflict)
    if is_built_in(device.provider) or _plugin_devices(device.kind, device.provider.name):
        return device
    if _has_plugin(device.kind):
        raise device.failure("its plugin is installed, but finds no hardware that it supports")
    raise DeviceError(
        f"The device {device} needs {device.provider.name}, which is not installed. Run "
        f"{device.provider.install}, or use {option('--device', 'cpu')}."
    )


def is_built_in(provider: Provider) -> bool:
    return provider.name in _built_in_names()


def known_providers() -> dict[str, Provider]:
    """The providers above, and any other that this build of ONNX Runtime has."""
    others = {
        name.removesuffix("ExecutionProvider").lower(): Provider(name, "")
        for name in _built_in_names()
        if name != "AzureExecutionProvider"  # it calls a web service
    }
    return PROVIDERS | {kind: others[kind] for kind in others if kind not in PROVIDERS}


@functools.cache
def _built_in_names() -> tuple[str, ...]:
    return tuple(onnxruntime().get_available_providers())


def _has_plugin(kind: str) -> bool:
    return importlib.util.find_spec(f"onnxruntime_ep_{kind}") is not None


@functools.cache
def _plugin_devices(kind: str, provider_name: str) -> tuple[Any, ...]:
    if provider_name in _built_in_names() or not _has_plugin(kind):
        return ()
    try:
        plugin = importlib.import_module(f"onnxruntime_ep_{kind}")
        onnxruntime().register_execution_provider_library(kind, plugin.get_library_path())
    except Exception as error:
        raise DeviceError(
            f"The {kind} plugin does not load: {first_line(error)}. "
            f"Run pip install --upgrade onnxruntime onnxruntime-ep-{kind}, or use "
            f"{option('--device', 'cpu')}."
        ) from error
    return tuple(each for each in onnxruntime().get_ep_devices() if each.ep_name == provider_name)


def _loader_error(kind: str) -> str | None:
    """ONNX Runtime only logs why a provider's library does not load, so it is loaded once more."""
    folder = Path(onnxruntime().__file__).with_name("capi")
    for library in folder.glob(f"*onnxruntime_providers_{kind}.*"):
        try:
            ctypes.CDLL(str(library))
        except OSError as error:
            return first_line(error)
    return None


@functools.cache
def _preload_cuda_libraries() -> None:
    """The `cuda` extra puts CUDA and cuDNN in site-packages, where the loader does not look."""
    import contextlib
    import io

    with contextlib.redirect_stdout(io.StringIO()):  # it prints, and results go there
        onnxruntime().preload_dlls()
