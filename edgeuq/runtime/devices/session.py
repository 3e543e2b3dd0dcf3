"""One graph on one device: starting its runtime, checking it, and what a fork leaves of it."""

import ctypes
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.errors import DeviceError, EdgeuqError, first_line
from edgeuq.forks import watch_for_forks
from edgeuq.runtime.devices.discovery import Device, find_device
from edgeuq.runtime.devices.lanes import LANE
from edgeuq.runtime.devices.onnx_runner import Model, OnnxRunner, Tuning, name_of_model
from edgeuq.runtime.devices.onnx_runner import Tensor as Tensor
from edgeuq.runtime.devices.openvino_runner import OpenVinoRunner
from edgeuq.spelling import is_offered, option

_PARALLELISM = "TOKENIZERS_PARALLELISM"
_USUAL = Tuning()


class Runner(Protocol):
    """What a runtime provides."""

    @property
    def has_threads(self) -> bool: ...

    def run(self, feed: Mapping[str, Tensor], outputs: Sequence[str], stay: bool) -> list[Tensor]:
        """The outputs as arrays, or with `stay`, left on the device for the next graph."""

    def upload(self, array: Array) -> Tensor:
        """Copy an array to the device once, for use in many runs."""


class Session:
    """With a `tolerance`, its first call is repeated on the CPU, and must agree."""

    def __init__(
        self,
        model: Model,
        device: Device,
        threads: int | None = None,
        tuning: Tuning = _USUAL,
        tolerance: float | None = None,
    ) -> None:
        self.device = device
        self._model, self._name = model, name_of_model(model)
        self._threads, self._tuning, self._tolerance = threads, tuning, tolerance
        watch_for_forks(self)
        self._start("runner", 1)

    @cached_property
    def runner(self) -> Runner:
        """It starts at once, so this runs only in a forked child, on its first use there."""
        return self._start("runner", 1)

    @cached_property
    def _lane_runner(self) -> Runner:
        return self.runner if self._threads == 1 else self._start("_lane_runner", LANE.count)

    def _start(self, name: str, lanes: int) -> Runner:
        with PROCESS.starting:
            if name not in vars(self):
                model, device = self._model, self.device
                if device.kind != "cpu":
                    PROCESS.claim(device)
                if device.kind == "openvino":
                    vars(self)[name] = OpenVinoRunner(model, device, self._threads, lanes)
                else:
                    threads = self._threads if lanes == 1 else 1
                    vars(self)[name] = OnnxRunner(model, device, threads, self._tuning)
                PROCESS.has_started = True
            runner: Runner = vars(self)[name]
            return runner

    def forked(self) -> None:
        """One with no threads of its own still works, and shares its weights with the parent."""
        for name in vars(self).keys() & {"runner", "_lane_runner"}:
            if vars(self)[name].has_threads or PROCESS.had_other_threads:
                # It is never freed, not even at exit: that would wait for threads that have gone.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(vars(self).pop(name)))

    def run(
        self, feed: Mapping[str, Tensor], outputs: Sequence[str], *, stay: bool = False
    ) -> list[Tensor]:
        try:
            results = (self._lane_runner if LANE.count else self.runner).run(feed, outputs, stay)
        except EdgeuqError:  # from starting again in a forked child
            raise
        except Exception as error:
            flag = "--max-batch-tokens"
            smaller = f"; if memory ran out, lower {option(flag)}" if is_offered(flag) else ""
            raise DeviceError(
                f"{self._name} failed on {self.device}: {first_line(error)}. Check that the rows "
                f"suit the model{smaller}."
            ) from error
        if (tolerance := self._tolerance) is not None:
            self._compare_with_cpu(feed, outputs, results, tolerance)
        return results

    def _compare_with_cpu(
        self,
        feed: Mapping[str, Tensor],
        outputs: Sequence[str],
        results: Sequence[Tensor],
        tolerance: float,
    ) -> None:
        reference = OnnxRunner(self._model, find_device("cpu"), 1, _USUAL)
        given = {name: download(tensor) for name, tensor in feed.items()}
        for right, found in zip(reference.run(given, outputs, False), results, strict=True):
            if not _is_near(download(found), right, tolerance):
                raise DeviceError(
                    f"On {self.device}, {self._name} does not give the outputs that it gives on "
                    f"the CPU. Use {option('--device', 'cpu')}."
                )
        self._tolerance = None

    def upload(self, array: Array) -> Tensor:
        return self.runner.upload(array)


def _is_near(found: Array, right: Array, tolerance: float) -> bool:
    """By the root mean square, since single values of an inner layer may round far apart."""
    if found.shape != right.shape:
        return False
    found, right = (each[np.isfinite(right)].astype(np.float64) for each in (found, right))
    return bool(np.sum((found - right) ** 2) <= tolerance**2 * max(np.sum(right**2), right.size))


def download(tensor: Tensor) -> Array:
    array: Array = tensor.numpy() if hasattr(tensor, "numpy") else tensor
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
