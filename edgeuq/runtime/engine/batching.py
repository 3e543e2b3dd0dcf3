"""Grouping rows into batches of similar length, within a budget of tokens."""

from collections.abc import Callable, Iterator

import numpy as np

from edgeuq.bundle import Graph
from edgeuq.modalities.modality import Positions, Prepared

# Tensors without a token axis count as one token for every so many values: about the widest
# layer of a BERT-sized model, so that one budget means similar memory for any model.
VALUES_PER_TOKEN = 4096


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
    order = np.argsort(-prepared.lengths, kind="stable")
    lengths = prepared.lengths[order]
    start = 0
    while start < prepared.count:
        longest = int(lengths[start])
        padding = np.cumsum(longest - lengths[start : start + capacity(longest)])
        end = start + int(np.searchsorted(padding, padding_allowance, side="right"))
        yield order[start:end], longest
        start = end
