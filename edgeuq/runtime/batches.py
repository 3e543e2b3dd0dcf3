"""Grouping rows into batches of similar length, within a budget of tokens."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Graph, Manifest
from edgeuq.modalities.modality import Positions, Prepared

# Tensors without a token axis count as one token for every so many values: about the widest
# layer of a BERT-sized model, so that one budget means similar memory for any model.
VALUES_PER_TOKEN = 4096
# CUDA's grids have at most this many blocks along the axis that several kernels use for the batch.
MOST_ROWS = 65_535
_FEWEST_FIXED_TOKENS = 16


def row_size(graph: Graph, tokens: int) -> float:
    """What one row of that length takes of the budget in one pass through a graph."""
    return tokens if graph.per_token else graph.widest / VALUES_PER_TOKEN


def plan_batches(
    prepared: Prepared, capacity: Callable[[int], int], padding_allowance: int
) -> Iterator[tuple[Positions, int]]:
    """Each batch's rows, and its length in tokens. `capacity` is the rows that fit at a length.

    A batch ends early rather than take more than `padding_allowance` padding tokens, which
    stands for what one more call would cost. With 0, only rows of one length share a batch.
    """
    if prepared.lengths is None:
        step = capacity(0)
        for start in range(0, prepared.count, step):
            yield slice(start, start + step), 0
        return
    # Longest first, so that the first batch sizes ONNX Runtime's arena for all the rest.
    widths = prepared.lengths if prepared.widths is None else prepared.widths
    order = np.argsort(-widths, kind="stable")
    lengths, widths = prepared.lengths[order], widths[order]
    start = 0
    while start < prepared.count:
        longest = int(lengths[start])
        padding = np.cumsum(widths[start] - widths[start : start + capacity(longest)])
        end = start + int(np.searchsorted(padding, padding_allowance, side="right"))
        yield order[start:end], longest
        start = end


class FixedShapes:
    """Rounds a batch's rows and tokens up to powers of two, for a device that tunes or compiles
    for each shape that it meets."""

    def __init__(self, manifest: Manifest) -> None:
        self._lengths = manifest.modality.lengths
        self._growing = [item for item in manifest.inputs if "tokens" in item.shape]
        self._pad_id = getattr(manifest.preprocess, "pad_id", 0)
        self.widens = self._lengths.pads and all(i.role != "values" for i in self._growing)

    def plan(
        self, prepared: Prepared, capacity: Callable[[int], int], padding_allowance: int
    ) -> Iterator[tuple[Positions, int]]:
        """As `plan_batches`, but a batch's last row may be repeated to fill it."""
        if prepared.lengths is not None and self.widens and padding_allowance:
            steps = 2 ** np.ceil(np.log2(np.maximum(prepared.lengths, _FEWEST_FIXED_TOKENS)))
            widths = np.minimum(steps.astype(np.int64), self._lengths.most)
            prepared = replace(prepared, lengths=np.maximum(widths, prepared.lengths))
        positions = np.arange(prepared.count)
        for rows, tokens in plan_batches(prepared, capacity, padding_allowance):
            yield filled(positions[rows]), tokens

    def widened(self, feed: Mapping[str, Array], tokens: int) -> dict[str, Array]:
        """The inputs with more padding, up to the length that `plan` gave."""
        wide = dict(feed)
        for item in self._growing if self.widens else ():
            values = feed[item.name]
            if item.role == "position_ids":
                wide[item.name] = np.tile(np.arange(tokens, dtype=values.dtype), (len(values), 1))
            else:
                filler = self._pad_id if item.role == "ids" else 0
                margins = ((0, 0), (0, tokens - values.shape[1]))
                wide[item.name] = np.pad(values, margins, constant_values=filler)
        return wide


def filled(rows: Array) -> Array:
    """The last one is repeated until their number is a power of two."""
    return np.pad(rows, (0, (1 << (len(rows) - 1).bit_length()) - len(rows)), "edge")


def power_of_two_within(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)
