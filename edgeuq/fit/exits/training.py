"""Teaching the exits' heads to give the full model's logits. This needs PyTorch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from edgeuq.arrays import Array
from edgeuq.fit.distillation import class_losses, seeded, unit_of
from edgeuq.graph.exit_heads import DROPOUT_RATE, ExitWeights, Recurrence

_POOLS = 8
_BASE_WIDTH, _MOST_WIDTH = 32, 256  # features: the base, and about one for each class
_INPUTS, _STATE = 96, 64  # of a GRU, in each direction
_INPUT_DROPOUT = 0.1
_STEP_ROWS = 32
_EPOCHS, _FEWEST_STEPS = 3, 200
_RATE_BY_UNITS, _HIGHEST_RATE, _WEIGHT_DECAY = 0.65, 0.02, 0.05
_INNER_RATE = 5e-3
_SCALING_BATCHES = 32


@dataclass(frozen=True, eq=False)
class Lesson:
    """A batch without padding."""

    positions: Sequence[Tensor]  # for each exit, what it reads: [rows, positions, units]
    logits: Tensor  # the full model's


def compact(positions: Array) -> Tensor:
    """As bfloat16: in half the memory, and with the range that some models' blocks need.

    NumPy rounds it, since PyTorch's threads would then spin against the encoder's.
    """
    upper_halves = (positions.view(np.uint32) + 0x8000) >> 16
    return torch.from_numpy(upper_halves.astype(np.uint16)).view(torch.bfloat16)


class _Standardising(nn.Linear):
    """It learns on standardised units, and takes them as they come."""

    def __init__(self, sample: Tensor, outputs: int) -> None:
        super().__init__(sample.shape[1], outputs)
        spread = sample.std(dim=0)
        self.mean, self.spread = sample.mean(dim=0), spread + 0.01 * spread.mean() + 1e-12

    def folded(self) -> tuple[Tensor, Tensor]:
        weight = self.weight / self.spread
        return weight, self.bias - weight @ self.mean

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input.float(), *self.folded())


class _StackedGrus(nn.Module):
    """Each exit's GRU in both directions, with all of them in one product for each token.

    Steps this small take their time in calls, so six exits cost less than one of `nn.GRU`.
    """

    def __init__(self, exits: int, inputs: int, state: int) -> None:
        super().__init__()

        def start(*shape: int) -> nn.Parameter:
            return nn.Parameter((2 * torch.rand(2 * exits, *shape) - 1) / math.sqrt(state))

        self.from_inputs, self.from_state = start(inputs, 3 * state), start(state, 3 * state)
        self.input_bias, self.state_bias = start(1, 3 * state), start(1, 3 * state)

    def forward(self, inputs: Tensor) -> Tensor:
        """From [exits, rows, tokens, inputs] to [exits, rows, tokens, 2 * state]."""
        exits, rows, tokens, _ = inputs.shape
        size = self.from_state.shape[1]
        both = torch.cat([inputs, inputs.flip(2)]).flatten(1, 2)
        given = torch.baddbmm(self.input_bias, both, self.from_inputs)
        state, states = inputs.new_zeros(2 * exits, rows, size), []
        for token in given.view(2 * exits, rows, tokens, -1).unbind(2):
            recalled = torch.baddbmm(self.state_bias, state, self.from_state)
            (gates, new), (old_gates, old) = (
                torch.split(x, 2 * size, 2) for x in (token, recalled)
            )
            update, reset = (gates + old_gates).sigmoid().chunk(2, 2)
            state = torch.addcmul(new, reset, old).tanh().lerp(state, update)
            states.append(state)
        forward, backward = torch.stack(states, 2).chunk(2)
        return torch.cat([forward, backward.flip(2)], 3)

    def of_exit(self, at: int) -> list[Tensor]:
        own = [at, at + len(self.from_inputs) // 2]
        biases = torch.cat([self.input_bias[own, 0], self.state_bias[own, 0]], 1)
        return [self.from_inputs[own].mT, self.from_state[own].mT, biases]


class _ExitHeads(nn.Module):
    """What `add_decision` computes at every exit, for rows without padding."""

    def __init__(self, samples: Sequence[Tensor], classes: int, reads_text: bool) -> None:
        super().__init__()
        width = min(_BASE_WIDTH + _POOLS * math.ceil(classes / _POOLS), _MOST_WIDTH)
        units = max(each.shape[1] for each in samples)
        inputs, state = min(_INPUTS, units), min(_STATE, units)
        self.first = nn.ModuleList(
            _Standardising(each, inputs if reads_text else _POOLS + width) for each in samples
        )
        self.grus = _StackedGrus(len(samples), inputs, state) if reads_text else None
        self.second = nn.ModuleList(
            nn.Linear(2 * state, _POOLS + width) for _ in range(len(samples) * reads_text)
        )
        self.last = nn.ModuleList(nn.Linear(width, classes) for _ in samples)

    def forward(self, positions: Sequence[Tensor]) -> Tensor:
        """[exits, rows, classes]."""
        projected = [first(each) for first, each in zip(self.first, positions, strict=True)]
        if self.grus is not None:
            # One mask for all tokens of a row, since drawing one for each takes as long as the GRU.
            inputs = torch.stack(projected)
            kept = nn.functional.dropout(
                torch.ones_like(inputs[:, :, :1]), _INPUT_DROPOUT, self.training
            )
            states = self.grus(inputs * kept)
            projected = [second(each) for second, each in zip(self.second, states, strict=True)]
        logits = []
        for last, each in zip(self.last, projected, strict=True):
            scores, features = each.split([_POOLS, each.shape[2] - _POOLS], 2)
            weighted = features.relu().unflatten(2, (_POOLS, -1)) * scores.softmax(1)[..., None]
            pooled = weighted.sum(dim=1).flatten(1)
            logits.append(last(nn.functional.dropout(pooled, DROPOUT_RATE, self.training)))
        return torch.stack(logits)

    def weights(self, at: int) -> ExitWeights:
        def arrays(*tensors: Tensor) -> list[Array]:
            return [np.ascontiguousarray(each.detach().numpy()) for each in tensors]

        weight, bias = cast(_Standardising, self.first[at]).folded()
        last, recurrence = cast(nn.Linear, self.last[at]), None
        if self.grus is not None:
            recurrence = Recurrence(*arrays(weight.T, bias, *self.grus.of_exit(at)))
            second = cast(nn.Linear, self.second[at])
            weight, bias = second.weight, second.bias
        # The scores need no bias, since a softmax over positions ignores it.
        scores, features, feature_bias = arrays(weight[:_POOLS].T, weight[_POOLS:].T, bias[_POOLS:])
        logits, logit_bias = arrays(last.weight.T, last.bias)
        return ExitWeights(scores, features, feature_bias, logits, logit_bias, recurrence)


@seeded(0, threads=1)  # the steps are too small to share out
def train_exits(
    lessons: Sequence[Lesson], reads_text: bool, show: Callable[[float], None]
) -> list[ExitWeights]:
    """With `reads_text`, each head has a GRU, and all must read the same number of positions.

    The heads' logits come in units of half the full model's median lead, whatever its scale.
    """
    some = lessons[:: math.ceil(len(lessons) / _SCALING_BATCHES)]
    samples = [
        torch.cat([each.flatten(0, 1) for each in batches]).float()
        for batches in zip(*(lesson.positions for lesson in some), strict=True)
    ]
    teacher = torch.cat([lesson.logits for lesson in lessons])
    classes, unit = teacher.shape[1], unit_of(teacher)
    heads = _ExitHeads(samples, classes, reads_text)
    groups = [{"params": list(first.parameters())} for first in heads.first]
    groups.append({"params": [p for name, p in heads.named_parameters() if "first" not in name]})
    rates = _rates([each.shape[1] for each in samples], classes, reads_text)
    optimiser = torch.optim.AdamW(groups, weight_decay=_WEIGHT_DECAY, fused=True)
    steps = _plan_steps([len(lesson.logits) for lesson in lessons])
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, len(steps), pct_start=0.1, cycle_momentum=False
    )
    for done, step in enumerate(steps):
        show(done / len(steps))
        logits = torch.cat([heads(lessons[at].positions) for at in step], dim=1)
        taught = torch.cat([lessons[at].logits for at in step])
        loss = class_losses(unit * logits, taught, unit).sum() / _STEP_ROWS
        optimiser.zero_grad()
        torch.autograd.backward(loss)
        optimiser.step()
        schedule.step()
    return [heads.weights(at) for at in range(len(samples))]


def _rates(units: Sequence[int], classes: int, reads_text: bool) -> list[float]:
    """For each exit's first layer, and then for all others."""
    # A step of Adam moves the outputs in proportion to the units that they read.
    first = [_RATE_BY_UNITS / each * math.sqrt(math.log(classes)) for each in units]
    if reads_text:  # a GRU needs smaller steps, and the more so the more classes it must keep apart
        first, inner = [each / 2 for each in first], _INNER_RATE / math.sqrt(math.log2(classes))
    else:
        inner = _INNER_RATE * math.sqrt(math.log2(classes))
    return [*(min(each, _HIGHEST_RATE) for each in first), inner]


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
