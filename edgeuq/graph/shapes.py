"""Learning every tensor's layout by running the graph, which works where inference gives up."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import name_of, operand
from edgeuq.graph.storage import save_graph
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.onnx_runner import Tuning
from edgeuq.runtime.devices.session import Session

# An axis has a fixed size, is the batch, grows with the text, or does something else.
Axis = int | Literal["batch", "tokens", "other"]
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Probe:
    rows: int
    tokens: int  # of a text, or a clip's frames; 0 where rows have one length
    feed: Mapping[str, Array]


@dataclass(frozen=True)
class Shapes:
    """From three probes: a first, one with more rows, and one with more tokens."""

    probes: Sequence[Probe]
    _sizes: Mapping[str, Sequence[Sizes]]
    _dtypes: Mapping[str, ir.DataType]
    peaks: Mapping[str, Array]  # for each input of a matrix product, every unit's largest magnitude

    def __contains__(self, value: ir.Value) -> bool:
        return value.name in self._sizes

    def sizes(self, value: ir.Value) -> Sequence[Sizes]:
        if value.const_value is not None:
            return [tuple(value.const_value.shape.numpy())] * len(self.probes)
        return self._sizes[name_of(value)]

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        if value.const_value is not None:
            return value.const_value.dtype
        return self._dtypes.get(name_of(value))

    def axes(self, value: ir.Value) -> tuple[Axis, ...]:
        return tuple(self._axis(sizes) for sizes in zip(*self.sizes(value), strict=True))

    def batch_axis(self, value: ir.Value) -> int | None:
        """None unless rows lie along exactly one axis, with nothing else folded into it."""
        axes = self.axes(value) if value in self else ()
        return axes.index("batch") if axes.count("batch") == 1 and "other" not in axes else None

    def spare_tokens(self, value: ir.Value) -> int:
        first = zip(self.axes(value), self.sizes(value)[0], strict=True)
        return max([0, *(n - self.probes[0].tokens for axis, n in first if axis == "tokens")])

    def values_per_row(self, value: ir.Value) -> int:
        return math.prod(self.sizes(value)[0]) // self.probes[0].rows

    def annotate(self, graph: ir.Graph) -> None:
        """Write types and shapes into the graph: ONNX Runtime fuses only what it can see."""
        lengths = tuple(probe.tokens for probe in self.probes)
        for value in (value for node in graph for value in node.outputs if value in self):
            sizes = zip(*self.sizes(value), strict=True)
            value.dtype = self._dtypes[name_of(value)]
            value.shape = ir.Shape(
                None if axis == "other" or (axis == "tokens" and seen != lengths) else axis
                for axis, seen in zip(self.axes(value), sizes, strict=True)
            )

    def _axis(self, sizes: Sizes) -> Axis:
        first, more_rows, more_tokens = sizes
        if first == more_rows == more_tokens:
            return first
        if sizes == tuple(probe.rows for probe in self.probes):
            return "batch"
        added_tokens = self.probes[2].tokens - self.probes[0].tokens
        return (
            "tokens" if first == more_rows and 0 < more_tokens - first <= added_tokens else "other"
        )


def probe_shapes(model: ir.Model, probes: Sequence[Probe], scratch: Path) -> Shapes:
    names = [name_of(value) for node in model.graph for value in node.outputs if value.name]
    seen: dict[str, list[Sizes]] = {}
    dtypes = {}
    products = (node for node in model.graph if node.op_type in ("MatMul", "Gemm"))
    multiplied = {name_of(operand(node, 0)) for node in products}
    peaks: dict[str, Array] = {}
    with exposing(model, names, scratch) as run:
        for probe in probes:
            for name, result in run(probe.feed).items():
                if isinstance(result, np.ndarray):
                    seen.setdefault(name, []).append(result.shape)
                    dtypes[name] = ir.DataType.from_numpy(result.dtype)
                    if name in multiplied:
                        peak = np.abs(result).reshape(-1, result.shape[-1]).max(axis=0)
                        same_units = name in peaks and peaks[name].shape == peak.shape
                        peaks[name] = np.maximum(peak, peaks[name]) if same_units else peak
    sizes = {name: each for name, each in seen.items() if len(set(map(len, each))) == 1}
    shapes = Shapes(probes, sizes, dtypes, peaks)
    shapes.annotate(model.graph)
    return shapes


@contextmanager
def exposing(
    model: ir.Model, names: Sequence[str], scratch: Path
) -> Iterator[Callable[[Mapping[str, Array]], dict[str, Array]]]:
    """A function from the model's inputs to those inputs and the named values."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "model.onnx")
        save_graph(model, path)
        exposed = onnx.load(path, load_external_data=False)
        del exposed.graph.value_info[:], exposed.graph.output[:]
        exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
        path.write_bytes(exposed.SerializeToString())
        sessions = [Session(path, find_device("cpu"), tuning=Tuning(optimise=False))]
        try:
            yield lambda feed: {
                **dict(zip(names, sessions[0].run(feed, names), strict=True)),
                **feed,
            }
        finally:
            sessions.clear()  # Windows cannot remove a file that is still mapped
