"""What a fork does to the native libraries of this process, whose threads stay behind."""

import os
import sys
import threading

from edgeuq.errors import DeviceError
from edgeuq.runtime.devices.providers import Device
from edgeuq.spelling import option

_PARALLELISM = "TOKENIZERS_PARALLELISM"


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
