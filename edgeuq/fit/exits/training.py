"""Teaching one exit's head to give the full model's probabilities. This needs PyTorch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from edgeuq.arrays import Array
from edgeuq.graph.early_exit.exit_heads import DROPOUT_RATE, ExitWeights

_POOLS = 8
_BASE_WIDTH, _MOST_WIDTH = 32, 256  # features: the base, and about one for each class
_STEP_ROWS = 48
_EPOCHS, _FEWEST_STEPS = 3, 200
_RATE_BY_UNITS, _HIGHEST_RATE, _WEIGHT_DECAY = 0.65, 0.02, 0.05
_SCALING_BATCHES = 32


def compact(positions: Array) -> Tensor:
    """As bfloat16: in half the memory, and with the range that some models' blocks need.

    NumPy rounds it, since PyTorch's threads would then spin against the encoder's.
    """
    upper_halves = (positions.view(np.uint32) + 0x8000) >> 16
    return torch.from_numpy(upper_halves.astype(np.uint16)).view(torch.bfloat16)


class _ExitHead(nn.Module):
    """What `add_decision` computes, for rows without padding."""

    def __init__(self, sample: Tensor, classes: int) -> None:
        super().__init__()
        width = min(_BASE_WIDTH + _POOLS * math.ceil(classes / _POOLS), _MOST_WIDTH)
        spread = sample.std(dim=0)
        self.mean, self.spread = sample.mean(dim=0), spread + 0.01 * spread.mean() + 1e-12
        self.first = nn.Linear(sample.shape[1], _POOLS + width)
        self.last = nn.Linear(width, classes)

    def folded(self) -> tuple[Tensor, Tensor]:
        """The first layer learns on standardised units; these take them as they come."""
        weight = self.first.weight / self.spread
        return weight, self.first.bias - weight @ self.mean

    def forward(self, positions: Tensor) -> Tensor:
        projected = nn.functional.linear(positions.float(), *self.folded())
        attention = projected[..., :_POOLS].softmax(dim=1)
        features = torch.unflatten(projected[..., _POOLS:].relu(), 2, (_POOLS, -1))
        pooled = (features * attention[..., None]).sum(dim=1).flatten(1)
        logits: Tensor = self.last(nn.functional.dropout(pooled, DROPOUT_RATE, self.training))
        return logits


@contextmanager
def _seeded_on_one_thread() -> Iterator[None]:
    """The steps are too small to share out, and the caller's own settings come back after."""
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_num_threads(1)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)


@_seeded_on_one_thread()
def train_exit(blocks: Sequence[Tensor], targets: Sequence[Array]) -> tuple[ExitWeights, Array]:
    """The weights, and each row's margin.

    Both arguments are lists of batches: a block's outputs [rows, positions, units], and the full
    model's probabilities [rows, classes].
    """
    some = blocks[:: math.ceil(len(blocks) / _SCALING_BATCHES)]
    head = _ExitHead(torch.cat([each.flatten(0, 1) for each in some]).float(), targets[0].shape[1])
    _train(head, blocks, [torch.from_numpy(each).float() for each in targets])
    with torch.no_grad():
        best = torch.cat([head.eval()(batch) for batch in blocks]).topk(2).values
        weight, bias = head.folded()
        # The scores need no bias, since a softmax over positions ignores it.
        layers = (weight[:_POOLS].T, weight[_POOLS:].T, bias[_POOLS:], head.last.weight.T)
        arrays = [np.ascontiguousarray(each.detach().numpy()) for each in (*layers, head.last.bias)]
    return ExitWeights(*arrays), (best[:, 0] - best[:, 1]).numpy()


def _train(head: _ExitHead, blocks: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    steps = _plan_steps([len(batch) for batch in blocks])
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    # A step of Adam moves the outputs in proportion to the units that they read. More classes
    # need longer steps; with two, those make a head sure of its mistakes, so fewer rows can leave.
    units, classes = head.first.in_features, head.last.out_features
    rate = min(_RATE_BY_UNITS / units * math.sqrt(math.log(classes)), _HIGHEST_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rate, len(steps), pct_start=0.1, cycle_momentum=False
    )
    for step in steps:
        logits = torch.cat([head(blocks[at]) for at in step])
        loss = nn.functional.cross_entropy(logits, torch.cat([targets[at] for at in step]))
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        schedule.step()


def _plan_steps(batch_rows: Sequence[int]) -> list[list[int]]:
    """The batches of each step. A batch has rows of one length, so it may be small."""
    epochs = max(_EPOCHS, math.ceil(_FEWEST_STEPS * _STEP_ROWS / sum(batch_rows)))
    steps: list[list[int]] = []
    for _ in range(epochs):
        for at in torch.randperm(len(batch_rows)).tolist():
            if not steps or sum(batch_rows[each] for each in steps[-1]) >= _STEP_ROWS:
                steps.append([])
            steps[-1].append(at)
    return steps
