"""A bundle's sessions on one device. Each is opened when first needed, and again after a fork."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from edgeuq.bundle import Bundle, Graph
from edgeuq.bundle.forking import watch_for_forks
from edgeuq.runtime.devices import tensorrt
from edgeuq.runtime.devices.providers import Device
from edgeuq.runtime.devices.session import Session

# A graph with less of the work than this gets no thread pool, whose idle spinning would slow
# the graph that has the rest.
_LIGHT_WORK = 0.02


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A bound method that its own object can keep. In a cycle, a model that was let go would keep
    its memory and its mapped files until the next collection."""
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> Any:
        bound = reference()
        assert bound is not None, "whoever uses an engine's part must keep the engine"
        return bound(*arguments)

    return call


class Sessions:
    def __init__(self, bundle: Bundle, device: Device, threads: int | None, most_rows: int) -> None:
        self.by_file: dict[str, Session] = {}
        self._bundle = bundle
        self._device = device
        self._threads = threads
        self._most_rows = most_rows
        self._lock = threading.Lock()
        watch_for_forks(self)

    def __call__(self, graph: Graph) -> Session:
        bundle = self._bundle
        with bundle.loading(), self._lock:
            if graph.file not in self.by_file:
                options = None
                if self._device.kind == "tensorrt":
                    options = tensorrt.engine_options(bundle, graph, self._most_rows)
                self.by_file[graph.file] = Session(
                    bundle.path(graph.file),
                    self._device,
                    1 if graph.work < _LIGHT_WORK else self._threads,
                    spins=bundle.manifest.early_exit is None,  # stages take turns on the cores
                    engine_options=options,
                    restart=weakly(self._restart),
                )
            return self.by_file[graph.file]

    def forked(self) -> None:
        self._lock = threading.Lock()

    def _restart(self) -> None:
        """All at once, since stages share one file of weights, which has to be laid out anew."""
        with self._bundle.loading(), self._lock:
            for file, session in self.by_file.items():
                if not session.is_started:
                    session.start(self._bundle.path(file))
