"""What a graph's values are like on example rows."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import name_of
from edgeuq.graph.int8.layers import Layer
from edgeuq.graph.shapes import Shapes, exposing

_MOST_PLACES = 8192  # tokens or pixels that are kept of each value
_MOST_NUMBERS = 2**28  # that are kept in all: 1 GB

Feed = Mapping[str, Array]


@dataclass(frozen=True)
class Observed:
    """One value. A channel is a unit of a product, or a filter's map."""

    low: Array  # of each channel, at every place
    high: Array
    sample: Array  # [places, channels]


def observe(
    model: ir.Model,
    shapes: Shapes,
    channel_axes: Mapping[ir.Value, int],
    convolutions: Sequence[Layer],
    feeds: Iterable[Feed],
    rows: int,
    scratch: Path,
) -> tuple[dict[str, Observed], dict[ir.Node, Array]]:
    """The values by name, and a sample of each convolution's windows.

    Each feed is a single row, so that no padding is taken for data.
    """
    axes = {name_of(value): axis for value, axis in channel_axes.items()}
    width = sum(shapes.sizes(value)[0][axis] for value, axis in channel_axes.items())
    width += sum(each.weight[0].size for each in convolutions)
    count = math.ceil(min(_MOST_PLACES, _MOST_NUMBERS / width) / rows)
    rng = np.random.default_rng(0)
    seen: dict[str, list[tuple[Array, Array, Array]]] = defaultdict(list)
    windows: dict[ir.Node, list[Array]] = defaultdict(list)
    computed = [name_of(value) for value in channel_axes if not value.is_graph_input()]
    with exposing(model, computed or [name_of(model.graph.outputs[0])], scratch) as run:
        for feed in feeds:
            results = run(feed)
            for name, axis in axes.items():
                values = np.moveaxis(results[name], axis, -1)
                values = values.reshape(-1, values.shape[-1])
                sample = values[rng.permutation(len(values))[:count]]
                seen[name].append((values.min(axis=0), values.max(axis=0), sample))
            for layer in convolutions:
                windows[layer.node].append(
                    layer.windows(results[name_of(layer.source)], count, rng)
                )
    observed = {}
    for name in axes:
        lows, highs, samples = zip(*seen.pop(name), strict=True)
        observed[name] = Observed(np.min(lows, 0), np.max(highs, 0), np.concatenate(samples))
    return observed, {node: np.concatenate(windows.pop(node)) for node in list(windows)}
