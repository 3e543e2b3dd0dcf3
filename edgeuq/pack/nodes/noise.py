"""A head's noise inputs, as constants of the graph."""

import math

import numpy as np
import onnx_ir as ir

from edgeuq.arrays import Array
from edgeuq.graph.edit import Builder
from edgeuq.pack.nodes.terms import Term
from edgeuq.runtime.engine.running import Method
from edgeuq.uncertainty.samplers import SAMPLERS, Noise

_BITS = (np.arange(256) >> np.arange(8)[:, None] & 1).astype(np.float32)  # [bit, byte]


def mask_bytes(method: Method, max_tokens: int) -> int:
    """What a method's dropout masks take in the file; 0 for other samplers."""
    if method.head.sampler != "dropout":
        return 0
    units = sum(math.prod(n.sizes(max_tokens)) for g in method.head.graphs for n in g.noise)
    return units * _bytes_per_unit(method)


def noise_value(
    build: Builder, noise: Noise, method: Method, tokens: Term | None, max_tokens: int
) -> ir.Value:
    """[draws, *shape]. `tokens` is the batch's length, as int64 [1], for a model of text."""
    sampler = SAMPLERS[method.head.sampler]
    if not sampler.random:
        return build("Expand", np.ones(1, np.float32), _shape(build, [1], noise, tokens))
    draws = sampler.draws(noise, noise.sizes(max_tokens), method.sampling)
    if method.head.sampler != "dropout":
        return build.constant(np.stack(list(draws)))

    # One bit a draw, since masks over tokens must reach the longest text.
    count, groups = 1 + method.sampling.k, _bytes_per_unit(method)
    stored = np.zeros((groups, *noise.sizes(max_tokens)), np.uint8)
    scales: Array = np.zeros((count, *(1 for _ in noise.shape)), np.float32)
    for draw, mask in enumerate(draws):
        bit, group = divmod(draw, groups)
        stored[group] |= (mask > 0).astype(np.uint8) << bit
        scales[draw] = mask.max()
    packed = build.constant(stored)
    if "tokens" in noise.shape:
        ends = _shape(build, [groups], noise, tokens)
        packed = build("Slice", packed, [0] * stored.ndim, ends)
    bits = build("Gather", _BITS, build("Cast", packed, to=int(ir.DataType.INT32)), axis=1)
    sizes = build("Concat", [8 * groups], build("Shape", packed, start=1), axis=0)
    return build("Mul", build("Slice", build("Reshape", bits, sizes), [0], [count], [0]), scales)


def _bytes_per_unit(method: Method) -> int:
    return math.ceil((1 + method.sampling.k) / 8)


def _shape(build: Builder, leading: list[int], noise: Noise, tokens: Term | None) -> ir.Value:
    if tokens is None or "tokens" not in noise.shape:
        return build.constant([*leading, *noise.sizes(0)])
    length = tokens.op("Add", [noise.spare_tokens]).value
    sizes = (length if size == "tokens" else [size] for size in noise.shape)
    return build("Concat", leading, *sizes, axis=0)
