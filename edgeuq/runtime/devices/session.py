"""The one place where ONNX Runtime sessions are made and run."""

import ctypes
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.bundle import StoredGraph
from edgeuq.errors import BundleError, DeviceError, EdgeuqError, first_line
from edgeuq.forks import watch_for_forks
from edgeuq.runtime.devices import tensorrt
from edgeuq.runtime.devices.cores import thread_limit
from edgeuq.runtime.devices.discovery import Device, onnxruntime
from edgeuq.spelling import is_offered, option

Tensor = Any  # a NumPy array, or an OrtValue that stays on the device

# On a CPU, the fused operator takes several times as long as the two that it replaces.
_SLOW_ON_CPU = ["SkipLayerNormFusion"]

_PARALLELISM = "TOKENIZERS_PARALLELISM"


class Session:
    """One graph on one device. Every device but the CPU runs through IOBinding."""

    def __init__(
        self,
        model: Path | bytes | StoredGraph,
        device: Device,
        threads: int | None = None,
        *,
        profile_to: Path | None = None,
        optimise: bool = True,
        spins: bool = True,
        engine_options: Mapping[str, str] | None = None,
    ) -> None:
        self.device = device
        self._model = model
        self._threads, self._threads_in_use = threads, 0
        self._profile_to = profile_to
        self._optimise = optimise
        self._spins = spins
        self._engine_options = engine_options or {}
        self._name = "the graph" if isinstance(model, bytes) else model.name
        self._on_cpu = device.kind == "cpu"
        watch_for_forks(self)
        self._start()

    @cached_property
    def native(self) -> Any:
        """`_start` sets it, so this runs only in a forked child, on its first use there."""
        self._start()
        return vars(self)["native"]

    def _start(self) -> None:
        with PROCESS.starting:
            if "native" in vars(self):
                return
            if not self._on_cpu:
                PROCESS.claim(self.device)
            try:
                native = self._open(self._engine_options)
            except EdgeuqError:
                raise
            except Exception as error:
                if "install TensorRT libraries" in str(error):  # which does not say what is missing
                    raise self.device.failure(self.device.why_not_started()) from error
                if not self._on_cpu:
                    raise self.device.failure(first_line(error)) from error
                raise BundleError(
                    f"ONNX Runtime cannot load {self._name}: {first_line(error)}. "
                    "Check the bundle with `edgeuq info --verify`, or upgrade onnxruntime."
                ) from error
            # A provider whose libraries are missing is dropped with no more than a log line.
            if self.device.provider.name not in native.get_providers():
                raise self.device.failure(self.device.why_not_started())
            self.native, PROCESS.has_started = native, True

    def forked(self) -> None:
        """One with no threads of its own still works, and shares its weights with the parent."""
        survives = self._on_cpu and self._threads_in_use == 1 and not PROCESS.had_other_threads
        if "native" in vars(self) and not survives:
            # It is never freed, not even at exit: that would wait for threads that have gone.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(self).pop("native")))

    def _open(self, engine_options: Mapping[str, str]) -> Any:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        limit = None if "ORT_INTRA_OP_NUM_THREADS" in os.environ else thread_limit()
        self._threads_in_use = options.intra_op_num_threads = self._threads or limit or 0
        options.log_severity_level = 4
        # Hands out work in shrinking pieces, so that a core that is held up delays no other.
        options.add_session_config_entry("session.dynamic_block_base", "4")
        if not self._spins:  # between runs, where its idle threads would slow another session's
            options.add_session_config_entry("session.force_spinning_stop", "1")
        if not self._optimise:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._profile_to is not None:
            options.enable_profiling = True
            options.profile_file_prefix = str(self._profile_to)
        model = self._model
        if isinstance(model, StoredGraph):
            _give_weights(options, model)
            model = model.content
        providers = self.device.attach(options, engine_options)
        try:
            return runtime.InferenceSession(
                model,
                options,
                providers,
                enable_fallback=0,
                disabled_optimizers=_SLOW_ON_CPU if self._on_cpu else None,
            )
        except Exception as error:
            if (fewer := tensorrt.options_after(error, engine_options)) is None:
                raise
        return self._open(fewer)

    def run(
        self, feed: Mapping[str, Tensor], outputs: Sequence[str], *, stay: bool = False
    ) -> list[Tensor]:
        """The outputs as arrays, or with `stay`, left on the device for the next graph."""
        try:
            if self._on_cpu:
                results: list[Tensor] = self.native.run(outputs, feed)
                return results
            return self._run_bound(feed, outputs, stay)
        except EdgeuqError:  # from starting again in a forked child
            raise
        except Exception as error:
            flag = "--max-batch-tokens"
            smaller = f"; if memory ran out, lower {option(flag)}" if is_offered(flag) else ""
            raise DeviceError(
                f"{self._name} failed on {self.device}: {first_line(error)}. Check that the rows "
                f"suit the model{smaller}."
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
        PROCESS.claim(self.device)
        return onnxruntime().OrtValue.ortvalue_from_numpy(array, *self._memory())

    def _memory(self) -> tuple[str, int]:
        memory = self.device.provider.memory
        return memory, 0 if memory == "cpu" else self.device.index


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


def download(tensor: Tensor) -> Array:
    array: Array = tensor.numpy() if isinstance(tensor, onnxruntime().OrtValue) else tensor
    return array


class Process:
    """What a forked child must know of its parent."""

    def __init__(self) -> None:
        # A fork waits for this, or the child could inherit ONNX Runtime's own locks held.
        self.starting = threading.RLock()
        self.has_started = False
        self.had_other_threads = False
        self.drivers: dict[str, int] = {}  # for each kind of device, the process that started it

    def before_fork(self) -> None:
        self.starting.acquire()
        # `threading` does not know of threads that a server written in C has started.
        self.had_other_threads = len(sys._current_frames()) > 1

    def after_fork_in_child(self) -> None:
        self.starting.release()
        # `tokenizers` gives up its lost threads by itself, unless this variable insists on them.
        if self.has_started and "tokenizers" in sys.modules and _PARALLELISM in os.environ:
            os.environ[_PARALLELISM] = "false"

    def claim(self, device: Device) -> None:
        driver = "cuda" if device.provider.memory == "cuda" else device.kind
        if self.drivers.setdefault(driver, os.getpid()) != os.getpid():
            raise DeviceError(
                f"The device {device} was started before this process was forked, and its driver "
                "does not survive a fork. Call edgeuq.load only after the fork, start processes "
                f'with the "spawn" method, or use {option("--device", "cpu")}.'
            )


PROCESS = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=PROCESS.before_fork,
        after_in_parent=PROCESS.starting.release,
        after_in_child=PROCESS.after_fork_in_child,
    )
