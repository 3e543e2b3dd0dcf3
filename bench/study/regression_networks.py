"""Gal and Ghahramani's network: training many copies at once, and writing one as an ONNX file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

UNITS, BATCH_ROWS, LEARNING_RATE = 50, 128, 0.01
_MASK_ROWS = 1 << 14  # masks are cut from one pool, since drawing them would cost most of a step

_GRAPH = """
<ir_version: 9, opset_import: ["": 18]>
network (float[batch, {features}] x) => (float[batch, 1] y) <bool training = {{0}}> {{
    kept = Dropout(x, rate, training)
    sums = Gemm(kept, hidden, hidden_bias)
    units = Relu(sums)
    kept_units = Dropout(units, rate, training)
    y = Gemm(kept_units, readout, readout_bias)
}}
"""

Network = dict[str, np.ndarray]  # the graph's constants, by name


def train_networks(
    tables: Sequence[np.ndarray], rates: Sequence[float], steps: int, seed: int
) -> list[Network]:
    """One for each standardised table and its dropout rate, by least squares on the last column."""
    random = torch.Generator().manual_seed(seed)
    rows = torch.tensor(np.stack(tables), dtype=torch.float32)
    count, features = len(rows), rows.shape[2] - 1
    weights = {
        "hidden": _glorot(count, features, UNITS, random),
        "hidden_bias": torch.zeros(count, 1, UNITS),
        "readout": _glorot(count, UNITS, 1, random),
        "readout_bias": torch.zeros(count, 1, 1),
    }
    hidden, hidden_bias, readout, readout_bias = (w.requires_grad_() for w in weights.values())
    keeps, keep_of = (1 - torch.tensor(rates)[:, None, None]).unique(dim=0, return_inverse=True)
    pools = [
        (torch.rand(_MASK_ROWS, width, generator=random) < keeps) / keeps
        for width in (features, UNITS)
    ]
    optimiser = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for start in torch.randint(_MASK_ROWS - BATCH_ROWS, (steps,), generator=random).tolist():
        batch = rows.index_select(1, torch.randperm(rows.shape[1], generator=random)[:BATCH_ROWS])
        masks = [pool[:, start : start + BATCH_ROWS].index_select(0, keep_of) for pool in pools]
        units = hidden_bias.baddbmm(batch[..., :-1] * masks[0], hidden).relu_()
        errors = readout_bias.baddbmm(units * masks[1], readout) - batch[..., -1:]
        optimiser.zero_grad()
        errors.square().mean(dim=1).sum().backward()
        optimiser.step()
        schedule.step()
    return [
        {name: each[at].detach().numpy() for name, each in weights.items()}
        | {"rate": np.array(rate, np.float32)}
        for at, rate in enumerate(rates)
    ]


def write_network(network: Network, path: Path) -> None:
    """The study exports hundreds of networks, and an ONNX file needs no tracing."""
    model = onnx.parser.parse_model(_GRAPH.format(features=len(network["hidden"])))
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in network.items())
    onnx.save(model, path)


def _glorot(count: int, inputs: int, outputs: int, random: torch.Generator) -> Tensor:
    limit = (6 / (inputs + outputs)) ** 0.5
    return torch.empty(count, inputs, outputs).uniform_(-limit, limit, generator=random)
