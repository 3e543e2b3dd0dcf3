"""A graph in OpenVINO's own runtime, on the processor."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgeuq.arrays import Array
from edgeuq.bundle import StoredGraph
from edgeuq.bundle.kept_weights import temporary_folder
from edgeuq.errors import DeviceError, first_line
from edgeuq.runtime.devices.cores import thread_limit
from edgeuq.runtime.devices.discovery import Device, openvino
from edgeuq.runtime.devices.onnx_runner import Model, name_of_model
from edgeuq.spelling import option

_SETTINGS = {
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,  # it would round what the export left in floats
    "ENABLE_CPU_PINNING": False,  # the calling thread is the host program's
}


class OpenVinoRunner:
    has_threads = True

    def __init__(self, model: Model, device: Device, threads: int | None, streams: int) -> None:
        """With several `streams`, so many calls run side by side, each on its share of threads."""
        core = openvino().Core()
        from edgeuq.runtime.devices.openvino_integers import extensions
        from edgeuq.runtime.devices.openvino_recurrence import mind_lengths

        core.add_extension(extensions())
        settings = _SETTINGS | device.options() | {"NUM_STREAMS": str(streams)}
        settings["INFERENCE_NUM_THREADS"] = threads or thread_limit() or 0
        try:
            with _as_file(model) as path:
                mind_lengths(graph := core.read_model(path))
                self._compiled = core.compile_model(graph, "CPU", settings)
        except OSError as error:
            raise device.failure(f"it reads graphs from a temporary folder: {error}") from error
        except RuntimeError as error:
            missing = re.search("No conversion rule found for operations: (.*)", str(error))
            cause = f"it has no {missing[1]}" if missing else _last_line(error)
            raise DeviceError(
                f"OpenVINO cannot run {name_of_model(model)}: {cause}. Use "
                f"{option('--device', 'cpu')}."
            ) from error
        self._inputs = {name for port in self._compiled.inputs for name in port.names}
        self._idle: list[Any] = []  # a request serves one call at a time

    def run(self, feed: Mapping[str, Array], outputs: Sequence[str], stay: bool) -> list[Array]:
        try:
            request = self._idle.pop()
        except IndexError:
            request = self._compiled.create_infer_request()
        given = {name: feed[name] for name in self._inputs.intersection(feed)}
        # With shared inputs, some small graphs corrupt the heap.
        request.infer(given, share_inputs=False, share_outputs=True)
        results = [request.get_tensor(name).data.copy() for name in outputs]
        self._idle.append(request)
        return results

    def upload(self, array: Array) -> Array:
        return array


@contextmanager
def _as_file(model: Model) -> Iterator[Path | bytes]:
    """OpenVINO finds weights only beside the graph's file, so that goes into their kept copy."""
    if not isinstance(model, StoredGraph):
        yield model
        return
    weights = model.weights
    if not (names := [name for name in weights.contents if name.encode() in model.content]):
        yield model.content
    elif folder := weights.folder:
        with tempfile.NamedTemporaryFile(
            dir=folder, prefix=".", suffix=".onnx", delete=False
        ) as file:
            file.write(model.content)
        try:
            yield Path(file.name)
        finally:
            Path(file.name).unlink(missing_ok=True)
    else:
        with tempfile.TemporaryDirectory(dir=temporary_folder(), ignore_cleanup_errors=True) as own:
            for name in names:
                Path(own, name).write_bytes(weights.contents[name])
            (path := Path(own, model.name)).write_bytes(model.content)
            yield path


def _last_line(error: Exception) -> str:
    """The earlier ones name its own source files."""
    return ([first_line(error), *filter(None, str(error).splitlines())])[-1].rstrip(". ")
