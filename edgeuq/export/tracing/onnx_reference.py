"""Running an ONNX source as it was saved, which is what its bundle must agree with."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.export.tracing.source_model import Feed
from edgeuq.graph.edit import name_of
from edgeuq.graph.passes.classical import unzip_scores
from edgeuq.graph.storage import save_graph
from edgeuq.runtime.devices.providers import find_device
from edgeuq.runtime.devices.session import Session


class SavedGraph:
    def __init__(self, model: ir.Model, scratch: Path) -> None:
        unzip_scores(model.graph)
        inputs = model.graph.inputs
        self.outputs = [name_of(value) for value in model.graph.outputs]
        self._dtypes = {name_of(each): each.dtype.numpy() for each in inputs if each.dtype}
        first = inputs[0].shape[0] if inputs and inputs[0].shape else None
        # How many rows it takes at once, where that is fixed.
        self.rows: int | None = first if isinstance(first, int) and first > 0 else None
        self._session = open_graph(model, scratch)

    def run(self, feed: Feed, names: Sequence[str]) -> list[Array]:
        count = len(next(iter(feed.values())))
        if self.rows is None and count > 1:
            # Some graphs declare a free batch size, and have a 1 in a Reshape all the same.
            try:
                results = self._run(feed, names)
                if any(each.shape[:1] == (count,) for each in results):
                    return results
            except EdgeuqError:
                self._run({name: array[:1] for name, array in feed.items()}, names)
            self.rows = 1
        size = self.rows or 1
        positions = np.arange(-(-count // size) * size).reshape(-1, size) % count
        parts = [self._run({name: feed[name][rows] for name in feed}, names) for rows in positions]
        return [_joined(each, size)[:count] for each in zip(*parts, strict=True)]

    def _run(self, feed: Feed, names: Sequence[str]) -> list[Array]:
        typed = {
            name: array.astype(self._dtypes.get(name, array.dtype)) for name, array in feed.items()
        }
        return list(map(_as_array, self._session.run(typed, names)))


def open_graph(model: ir.Model, scratch: Path) -> Session:
    path = Path(tempfile.mkdtemp(dir=scratch), "source.onnx")
    save_graph(model, path)
    return Session(path, find_device("cpu"), optimise=False)


def _joined(parts: Sequence[Array], rows: int) -> Array:
    has_batch_axis = parts[0].shape[:1] == (rows,)
    return np.concatenate(parts) if has_batch_axis else np.stack(parts)


def _as_array(result: Any) -> Array:
    if isinstance(result, np.ndarray):
        return result
    return np.empty(0, object)  # a sequence, which is no candidate for the prediction
