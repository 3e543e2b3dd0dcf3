"""The ranges of a graph's values on example rows, and the 256 levels that stand for each."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import Builder, name_of
from edgeuq.graph.int8.layers import PRODUCT_LEVELS, Layer
from edgeuq.graph.shapes import Shapes, exposing

_MOST_PLACES = 8192  # tokens or pixels that are kept of each value
_MOST_NUMBERS = 2**28  # that are kept in all: 1 GB

Feed = Mapping[str, Array]

_TOP = 255
_SMOOTHINGS = (0, 0.25, 0.5, 0.625, 0.75)  # the power of a channel's excess that moves to weights
_CLIPPINGS = tuple(0.85**power for power in range(10))
_TAIL = 64  # the largest and smallest values of a channel's sample, which tell what clipping costs
_COMPENSATED = 0.5  # about the share of the weights' squared error that `compensated` leaves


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


@dataclass(frozen=True)
class Grid:
    """A value is `(levels - zero) * step * factors`."""

    step: np.float32
    zero: np.uint8
    factors: Array | None = None  # one a channel, shaped to multiply the value

    def steps(self, channels: int) -> Array:
        factors = np.ones(channels, np.float32) if self.factors is None else self.factors.ravel()
        return self.step * factors

    def rounded(self, sample: Array) -> Array:
        """`levels - zero` for [places, channels, ...]."""
        steps = self.steps(sample.shape[1]).reshape(-1, *[1] * (sample.ndim - 2))
        levels: Array = np.rint(sample / steps).clip(-int(self.zero), _TOP - int(self.zero))
        return levels

    def quantise(self, build: Builder, value: ir.Value) -> ir.Value:
        if self.factors is not None:
            value = build("Mul", value, 1 / self.factors)
        return build("QuantizeLinear", value, self.step, self.zero)

    def restore(self, build: Builder, levels: ir.Value) -> ir.Value:
        value = build("DequantizeLinear", levels, self.step, self.zero)
        return value if self.factors is None else build("Mul", value, self.factors)


def choose_grid(
    seen: Observed,
    readers: Sequence[Layer],
    *,
    smooth: bool,
    headroom: float = 1,
    ceiling: float = np.inf,
) -> Grid:
    """The grid that adds the least squared error to the outputs of the layers that read it.

    A few channels are often far larger than the rest, and would take all the levels. With
    `smooth`, part of that excess may move into the readers' weights (SmoothQuant, Xiao et al.
    2023). With `headroom`, the grid reaches so many times as far as the examples did. It never
    reaches past `ceiling`.
    """
    places, channels = seen.sample.shape
    peaks = np.maximum(seen.high, -seen.low)
    excess = np.maximum(peaks / (np.median(peaks[peaks > 0]) if peaks.any() else 1), 1)
    weighing, largest = _sensitivity(readers if smooth else (), channels)
    # A value of exactly 0, as after ReLU, is rounded without error.
    rounding = weighing * (seen.sample != 0).mean(axis=0) / 12
    variances = seen.sample.var(axis=0)
    tails = np.sort(seen.sample, axis=0)
    tails = tails if places <= 2 * _TAIL else np.concatenate([tails[:_TAIL], tails[-_TAIL:]])

    def weight_error(factors: Array) -> float:
        steps = (largest * factors).max(axis=1) / PRODUCT_LEVELS
        return float(_COMPENSATED * (steps**2).sum() / 12 * (variances / factors**2).sum())

    def grid_error(factors: Array, low: float, high: float) -> float:
        cut = tails - tails.clip(low * factors, high * factors)
        rounded = rounding @ (factors * (high - low) / _TOP) ** 2
        return float(weighing @ (cut**2).sum(axis=0) / places + rounded)

    choices = []
    for power in _SMOOTHINGS if smooth else (0,):
        factors = (excess**power).astype(np.float32)
        lowest, highest = min((seen.low / factors).min(), 0), max((seen.high / factors).max(), 0)
        shares = _CLIPPINGS if headroom == 1 else (headroom,)
        ranges = {(lowest * a, highest * b) for a, b in itertools.product(shares[::3], shares)}
        error, low, high = min((grid_error(factors, *each), *each) for each in ranges)
        choices.append((error + weight_error(factors), power, low, min(high, ceiling), factors))
    _, power, low, high, factors = min(choices, key=lambda choice: choice[:2])
    step = np.float32((high - low) / _TOP or 1)
    window = readers[0].weight.ndim - 2 if power else 0
    shaped = factors.reshape(-1, *[1] * window) if power else None
    return Grid(step, np.uint8(np.rint(-low / step)), shaped)


def _sensitivity(readers: Sequence[Layer], channels: int) -> tuple[Array, Array]:
    """Each channel's sum of squared weights, and [outputs, channels] of their largest sizes.

    A layer with groups has no part in the second: its scales follow its few channels.
    """
    squares = np.full(channels, float(not readers))
    largest = [np.zeros((1, channels), np.float32)]
    for layer in readers:
        outputs, width = layer.weight.shape[:2]
        by_group = layer.weight.reshape(layer.groups, outputs // layer.groups, width, -1)
        squares += (by_group**2).sum(axis=(1, 3)).ravel()
        if layer.groups == 1:
            largest.append(np.abs(by_group[0]).max(axis=2))
    return squares, np.concatenate(largest)
