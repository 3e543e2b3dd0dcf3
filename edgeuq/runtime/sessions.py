"""A bundle's graphs on a device, each opened when it is first needed."""

import threading
from dataclasses import replace

from edgeuq.bundle import Bundle, Graph, HeadGraph
from edgeuq.forks import watch_for_forks
from edgeuq.runtime.devices import tensorrt
from edgeuq.runtime.devices.discovery import Device, find_device
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session

# As a share of an output's size. Rounding stays well inside; saturation lands far outside.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.1}
# A graph with less of the work than this gets no thread pool, whose idle spinning would slow
# the graph that has the rest.
_LIGHT_WORK = 0.02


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
        with self._lock:
            if graph.file not in self.by_file:
                self.by_file[graph.file] = self._open(graph)
            return self.by_file[graph.file]

    def _open(self, graph: Graph) -> Session:
        bundle, device, is_light = self._bundle, self._device, graph.work < _LIGHT_WORK
        manifest = bundle.manifest
        if device.kind == "openvino" and isinstance(graph, HeadGraph):
            # A call of OpenVINO costs more than a light head does, and bf16 would tie the logits.
            device = find_device("cpu") if is_light else replace(device, is_exact=True)
        tuning = Tuning(spins=manifest.early_exit is None)  # stages take turns on the cores
        if device.kind == "tensorrt":
            options = tensorrt.engine_options(bundle, graph, self._most_rows)
            tuning = replace(tuning, engine_options=options)
        # The outputs that were stored at export vouch for the model's own encoder.
        is_vouched_for = manifest.self_check and graph in manifest.encoders[0].stages
        tolerance = (
            None if device.kind == "cpu" or is_vouched_for else TOLERANCES[manifest.precision]
        )
        threads = 1 if is_light else self._threads
        return Session(bundle.graph(graph.file), device, threads, tuning, tolerance)

    def forked(self) -> None:
        self._lock = threading.Lock()
