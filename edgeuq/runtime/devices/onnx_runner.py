"""A graph in ONNX Runtime. Every device but the CPU runs through IOBinding."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgeuq.arrays import Array
from edgeuq.bundle import StoredGraph
from edgeuq.errors import BundleError, EdgeuqError, first_line
from edgeuq.runtime.devices import tensorrt
from edgeuq.runtime.devices.cores import thread_limit
from edgeuq.runtime.devices.discovery import Device, onnxruntime

Tensor = Any  # a NumPy array, or an OrtValue that stays on the device
Model = Path | bytes | StoredGraph

# On a CPU, the fused operator takes several times as long as the two that it replaces.
_SLOW_ON_CPU = ["SkipLayerNormFusion"]

SIGNABLE = "signable_zero"  # the name of a zero point, where all such may turn signed together
# Such a constant as protobuf lays it out: its type (uint8), its name, and its one byte.
_SIGNABLE_ZERO = re.compile(rb"\x10\x02(B.%s\.\d+J\x01)(.)" % SIGNABLE.encode(), re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Tuning:
    profile_to: Path | None = None
    optimise: bool = True
    spins: bool = True  # between runs, where its idle threads would slow another session's
    engine_options: Mapping[str, str] = field(default_factory=dict)


class OnnxRunner:
    def __init__(self, model: Model, device: Device, threads: int | None, tuning: Tuning) -> None:
        self._device, self._on_cpu = device, device.kind == "cpu"
        limit = None if "ORT_INTRA_OP_NUM_THREADS" in os.environ else thread_limit()
        self._threads = threads or limit or 0
        self.has_threads = self._threads != 1 or not self._on_cpu
        try:
            self.native = self._open(model, tuning, tuning.engine_options)
        except EdgeuqError:
            raise
        except Exception as error:
            if "install TensorRT libraries" in str(error):  # which does not say what is missing
                raise device.failure(device.why_not_started()) from error
            if not self._on_cpu:
                raise device.failure(first_line(error)) from error
            raise BundleError(
                f"ONNX Runtime cannot load {name_of_model(model)}: {first_line(error)}. "
                "Check the bundle with `edgeuq info --verify`, or upgrade onnxruntime."
            ) from error
        # A provider whose libraries are missing is dropped with no more than a log line.
        if device.provider.name not in self.native.get_providers():
            raise device.failure(device.why_not_started())

    def _open(self, model: Model, tuning: Tuning, engine_options: Mapping[str, str]) -> Any:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = self._threads
        options.log_severity_level = 4
        # Hands out work in shrinking pieces, so that a core that is held up delays no other.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if not tuning.spins:
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not tuning.optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if tuning.profile_to is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(tuning.profile_to)
        content: Path | bytes
        if isinstance(model, StoredGraph):
            _give_weights(options, model)
            is_arm = self._on_cpu and platform.machine().lower() in ("aarch64", "arm64")
            content = with_signed_levels(model.content) if is_arm else model.content
        else:
            content = model
        providers = self._device.attach(options, engine_options)
        try:
            return runtime.InferenceSession(
                content,
                options,
                providers,
                enable_fallback=0,
                disabled_optimizers=_SLOW_ON_CPU if self._on_cpu else None,
            )
        except Exception as error:
            if (fewer := tensorrt.options_after(error, engine_options)) is None:
                raise
        return self._open(model, tuning, fewer)

    def run(self, feed: Mapping[str, Tensor], outputs: Sequence[str], stay: bool) -> list[Tensor]:
        if self._on_cpu:
            results: list[Tensor] = self.native.run(outputs, feed)
            return results
        return self._run_bound(feed, outputs, stay)

    def _run_bound(
        self, feed: Mapping[str, Tensor], outputs: Sequence[str], stay: bool
    ) -> list[Tensor]:
        binding = self.native.io_binding()
        for name, tensor in feed.items():
            if isinstance(tensor, onnxruntime().OrtValue):
                binding.bind_ortvalue_input(name, tensor)
            else:
                binding.bind_cpu_input(name, tensor)
        for name in outputs:
            binding.bind_output(name, *(self._memory() if stay else ("cpu", 0)))
        self.native.run_with_iobinding(binding)
        results: list[Tensor] = binding.get_outputs() if stay else binding.copy_outputs_to_cpu()
        return results

    def upload(self, array: Array) -> Tensor:
        if self._on_cpu:
            return array
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, *self._memory())

    def _memory(self) -> tuple[str, int]:
        memory = self._device.provider.memory
        return memory, 0 if memory == "cpu" else self._device.index


def name_of_model(model: Model) -> str:
    return "the graph" if isinstance(model, bytes) else model.name


def with_signed_levels(content: bytes) -> bytes:
    """The same arithmetic, with levels from -128. A value takes its zero point's type.

    x86 is fastest with unsigned levels. On ARM, only signed ones reach the symmetric kernel that
    1x1 and shallow convolutions use. A device has no `onnx`, and no byte moves.
    """
    return _SIGNABLE_ZERO.sub(lambda zero: b"\x10\x03%s%c" % (zero[1], zero[2][0] ^ 128), content)


def _give_weights(options: Any, graph: StoredGraph) -> None:
    contents = graph.weights.contents
    if not (names := [name for name in contents if name.encode() in graph.content]):
        return
    if folder := graph.weights.folder:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder))
    elif hasattr(options, "add_external_initializers_from_files_in_memory"):
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        buffers = [contents[name] for name in names]
        options.add_external_initializers_from_files_in_memory(
            names, buffers, list(map(len, buffers))
        )
    else:
        raise BundleError(
            f"There is no kept copy of the weights of {graph.name}, and this ONNX Runtime cannot "
            "take them from memory. Upgrade onnxruntime, or set TMPDIR to a folder that is "
            "writable and has room for them, and load the bundle again."
        )
