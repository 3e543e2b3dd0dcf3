"""Training small networks side by side: an ensemble's members, or one head of any output kind.

A network is a linear layer, which starts at the model's own, plus a hidden layer, which learns
what that cannot: a variance, the gaps between quantiles, or where the known rows end.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.fit.heads.descent import Weights, descend
from edgeuq.fit.heads.problem import Problem
from edgeuq.graph.fitted_heads import Networks

_UNITS = 64
_FIRST_READOUT = 0.01
_OOD_BATCH_ROWS, _OOD_WEIGHT = 64, 1.0


def train_networks(
    problem: Problem,
    members: int,
    anchored: bool,
    random: torch.Generator,
    on_progress: Callable[[float], None],
) -> Networks:
    """With several members, each gets a bootstrap sample, and an anchor unless told otherwise."""
    posterior, scales, examples = problem.posterior, problem.step_scales, problem.examples
    inputs, truth = map(torch.tensor, problem.arrays(examples.known.train))
    held_inputs, held_truth = map(torch.tensor, problem.arrays(examples.known.held_out))
    ood = examples.ood and [
        torch.tensor(problem.arrays(rows)[0])
        for rows in (examples.ood.train, examples.ood.held_out)
    ]
    counts = _bootstrap_counts(members, len(truth), random)
    draws = torch.randn(members, *posterior.weights.shape, generator=random).double().numpy()
    anchors = draws * (anchored and members > 1) / math.sqrt(posterior.prior_precision)
    # Where the quadratic loss has its minimum: an anchor holds only as far as the data leave it.
    left = (anchors @ posterior.rotation.T) * posterior.variances * posterior.prior_precision
    linear = (posterior.weights + left @ posterior.rotation) / scales
    pull = _tensor(posterior.prior_precision * scales**2 / (2 * len(truth) * members))
    pulled_to = _tensor(anchors / scales)
    last = problem.training.last_layer(problem)
    copies, bias, ood_losses = _tensor(last.copies), _tensor(last.bias), last.ood_losses

    def outputs(weights: Weights, inputs: Tensor) -> Tensor:
        linear, hidden, readout, bias = weights
        straight = inputs @ linear
        straight = straight if straight.shape[2] == bias.shape[2] else straight * copies
        return straight + (inputs @ hidden).tanh() @ readout + bias

    def losses(weights: Weights, inputs: Tensor, truth: Tensor) -> Tensor:
        return problem.training.row_losses(
            problem.output, outputs(weights, inputs), truth, posterior.noise_variance
        )

    def batch_loss(weights: Weights, rows: Tensor) -> Tensor:
        loss = (counts[:, rows] * losses(weights, inputs[rows], truth[rows])).mean()
        if ood and ood_losses:
            novel = ood[0][torch.randint(len(ood[0]), (_OOD_BATCH_ROWS,), generator=random)]
            loss = loss + _OOD_WEIGHT * ood_losses(outputs(weights, novel)).mean()
        return loss + (pull * (weights[0] - pulled_to).square()).sum()

    def held_out_loss(weights: Weights) -> Tensor:
        loss = losses(weights, held_inputs, held_truth).mean()
        if ood and ood_losses:
            loss = loss + _OOD_WEIGHT * ood_losses(outputs(weights, ood[1])).mean()
        return loss

    length = inputs.square().sum(1).mean().sqrt()
    start = (
        _tensor(linear),
        torch.randn(members, inputs.shape[1], _UNITS, generator=random) / length,
        torch.randn(members, _UNITS, len(bias), generator=random) * _FIRST_READOUT,
        bias.repeat(members, 1, 1),
    )
    trained = descend(start, batch_loss, held_out_loss, len(truth), random, on_progress)
    linear, hidden, readout, offsets = (each.double().numpy() for each in trained)
    linear = problem.basis.on_features(linear * scales) * copies.numpy()
    linear[:, -1:] += offsets
    return Networks(
        centre=problem.basis.centre,
        linear=linear,
        hidden=problem.basis.on_features(hidden * scales),
        readout=readout,
        softplus=last.softplus,
    )


def _bootstrap_counts(members: int, rows: int, random: torch.Generator) -> Tensor:
    """How often each row occurs in each member's sample. A lone network takes every row once."""
    ones = torch.ones(members, rows)
    chosen = torch.randint(rows, (members, rows), generator=random)
    return torch.zeros_like(ones).scatter_add_(1, chosen, ones) if members > 1 else ones


def _tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32)
