"""The one place where ONNX Runtime sessions are made and run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgeuq.arrays import Array
from edgeuq.errors import BundleError, DeviceError, first_line
from edgeuq.runtime.devices.installation import onnxruntime
from edgeuq.runtime.devices.providers import Device
from edgeuq.spelling import option

Tensor = Any  # a NumPy array, or an OrtValue that stays on the device

# On a CPU, the fused operator takes several times as long as the two that it replaces.
_SLOW_ON_CPU = ["SkipLayerNormFusion"]


class Session:
    """One graph on one device. Every device but the CPU runs through IOBinding."""

    def __init__(
        self,
        model: Path | bytes,
        device: Device,
        threads: int | None = None,
        *,
        profile_to: Path | None = None,
        optimise: bool = True,
        spins: bool = True,
    ) -> None:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 4
        # Hands out work in shrinking pieces, so that a core that is held up delays no other.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if not spins:  # between runs, where its idle threads would slow another session's
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile_to is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(profile_to)
        self.device = device
        self._name = model.name if isinstance(model, Path) else "the graph"
        self._on_cpu = device.kind == "cpu"
        providers = device.attach(options)
        try:
            self.native = runtime.InferenceSession(
                model,
                options,
                providers,
                enable_fallback=0,
                disabled_optimizers=_SLOW_ON_CPU if self._on_cpu else None,
            )
        except Exception as error:
            if not self._on_cpu:
                raise device.failure(first_line(error)) from error
            raise BundleError(
                f"ONNX Runtime cannot load {self._name}: {first_line(error)}. "
                "Check the bundle with `edgeuq info --verify`, or upgrade onnxruntime."
            ) from error
        # A provider whose libraries are missing is dropped with no more than a log line.
        if device.provider.name not in self.native.get_providers():
            raise device.failure(f"ONNX Runtime could not start {device.provider.name}")

    def run(
        self, feed: Mapping[str, Tensor], outputs: Sequence[str], *, stay: bool = False
    ) -> list[Tensor]:
        """The outputs as arrays, or with `stay`, left on the device for the next graph."""
        try:
            if self._on_cpu:
                results: list[Tensor] = self.native.run(outputs, feed)
                return results
            return self._run_bound(feed, outputs, stay)
        except Exception as error:
            raise DeviceError(
                f"{self._name} failed on {self.device}: {first_line(error)}. Check that the rows "
                f"suit the model; if memory ran out, lower {option('--max-batch-tokens')}."
            ) from error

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
        """Copy an array to the device once, for use in many runs."""
        if self._on_cpu:
            return array
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, *self._memory())

    def _memory(self) -> tuple[str, int]:
        memory = self.device.provider.memory
        return memory, 0 if memory == "cpu" else self.device.index


def download(tensor: Tensor) -> Array:
    array: Array = tensor.numpy() if isinstance(tensor, onnxruntime().OrtValue) else tensor
    return array
