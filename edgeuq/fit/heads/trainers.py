"""From encoded rows to a head and its graph, for each method. This needs PyTorch.

A network is a linear layer, which starts at the model's own, plus a hidden layer, which learns
what that cannot: a variance, the gaps between quantiles, or where the known rows end.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.bundle import Head, Manifest
from edgeuq.errors import EdgeuqError
from edgeuq.fit.heads.examples import Encoded, Examples
from edgeuq.fit.heads.problem import Posterior, Problem
from edgeuq.fit.heads.recipe import Recipe
from edgeuq.fit.tasks import pose_problem
from edgeuq.graph.fitted_heads import Networks, NormalLayer, head_graph
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.session import Session
from edgeuq.runtime.heads import HeadRun
from edgeuq.runtime.inputs import ShowStep
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling
from edgeuq.uncertainty.summary import Draws

_UNITS = 64
_FIRST_READOUT = 0.01
_OOD_BATCH_ROWS, _OOD_WEIGHT = 64, 1.0

_FIRST_STD = 0.3  # as a share of the Laplace posterior's
_LOG_PACE = 5  # logs must move by whole units, where weights move by tenths
_HELD_OUT_DRAWS = 4

_BATCH_ROWS, _LEARNING_RATE = 256, 0.005
_AVERAGED_STEPS = 25  # the average forgets at this rate, and is judged this often
_PATIENCE, _MOST_ROUNDS = 12, 120
_LEAST_GAIN = 1e-4  # in nats a row; anything smaller does not renew the patience

Weights = Sequence[Tensor]


@dataclass(frozen=True)
class TrainedHead:
    head: Head
    content: bytes  # of its one graph

    def draw(self, rows: Encoded) -> Draws:
        """Runs the graph itself, at the default sampling."""
        (graph,), sampler = self.head.graphs, SAMPLERS[self.head.sampler]
        run = HeadRun(graph, Session(self.content, find_device("cpu")), sampler, Sampling())
        feed = dict(zip(graph.inputs, _features(rows), strict=False))
        (outputs,) = run(feed, 0, run.size(0), graph.outputs)
        return Draws(outputs[:, sampler.random :], outputs[:, 0])


def train_head(
    recipe: Recipe, examples: Examples, manifest: Manifest, show: ShowStep
) -> TrainedHead:
    def on_progress(fraction: float | None) -> None:
        show(f"Training {recipe.method}", fraction)

    on_progress(None)
    problem = pose_problem(examples, recipe.output)
    random = torch.Generator().manual_seed(recipe.seed % 2**63)
    weights: NormalLayer | Networks
    if recipe.method == "laplace":
        weights = normal_layer(problem, problem.posterior)
    elif recipe.method == "bbb":
        weights = normal_layer(problem, bayes_by_backprop(problem, random, on_progress))
    else:
        weights = train_networks(problem, recipe.members, recipe.anchored, random, on_progress)

    names = [manifest.encoders[0].views["last"]]
    if problem.basis.reads_outputs:
        names.append(manifest.heads["softmax"].graphs[0].outputs[0])
    shapes = [array.shape[1:] for array in _features(examples.known.train)]
    graph, content = head_graph(recipe.method, weights, dict(zip(names, shapes, strict=False)))
    return TrainedHead(
        Head(sampler=recipe.sampler, output=problem.output, graphs=(graph,)), content
    )


def _features(rows: Encoded) -> tuple[Array, Array]:
    """As the engine offers them: the model's outputs have an axis for their one draw."""
    return rows.last, rows.outputs[:, None]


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


def normal_layer(problem: Problem, posterior: Posterior) -> NormalLayer:
    weights, variances, rotation = posterior.weights, posterior.variances, posterior.rotation
    if problem.output.kind == "gaussian":  # its log-variance is a second output, and certain
        weights, variances = (np.pad(each, [(0, 0), (0, 1)]) for each in (weights, variances))
        weights[-1, 1], rotation = math.log(posterior.noise_variance), np.eye(2)
    basis = problem.basis
    return NormalLayer(
        centre=basis.centre,
        axes=basis.axes,
        weights=weights,
        variances=variances,
        rotation=rotation,
    )


def bayes_by_backprop(
    problem: Problem, random: torch.Generator, on_progress: Callable[[float], None]
) -> Posterior:
    """Maximises the evidence lower bound, with the prior that the marginal likelihood chose.

    The weights are independent along the principal axes. Along the features themselves, which
    are correlated, a mean field would lose most of the uncertainty between clusters of rows.
    """
    laplace, scales, known = problem.posterior, problem.step_scales, problem.examples.known
    inputs, truth = map(torch.tensor, problem.arrays(known.train))
    held_inputs, held_truth = map(torch.tensor, problem.arrays(known.held_out))
    precision = torch.tensor(laplace.prior_precision * scales**2).float()
    width = laplace.weights.shape[1]

    def bound(weights: Weights, inputs: Tensor, truth: Tensor, noise: Tensor) -> Tensor:
        means, log_variances, log_noise = weights[0], _LOG_PACE * weights[1], _LOG_PACE * weights[2]
        variances = log_variances.exp()
        outputs = inputs @ means + (inputs.square() @ variances).sqrt() * noise
        if problem.output.kind == "gaussian":
            outputs = torch.cat([outputs, log_noise.expand_as(outputs)], dim=-1)
        divergence = (precision * (variances + means.square()) - log_variances).double().sum() / 2
        return problem.training.row_losses(
            problem.output, outputs, truth, 0
        ).mean() + divergence / len(known.train)

    def batch_bound(weights: Weights, rows: Tensor) -> Tensor:
        noise = torch.randn(len(rows), width, generator=random)
        return bound(weights, inputs[rows], truth[rows], torch.stack([noise, -noise]))

    held_noise = torch.randn(_HELD_OUT_DRAWS // 2, len(held_truth), width, generator=random)
    held_noise = torch.cat([held_noise, -held_noise])
    mean_field = 1 / (1 / laplace.variances @ np.square(laplace.rotation))
    start = (
        laplace.weights / scales,
        np.log(mean_field * (_FIRST_STD / scales) ** 2) / _LOG_PACE,
        np.log([laplace.noise_variance or 1.0]) / _LOG_PACE,
    )
    trained = descend(
        [torch.tensor(each).float() for each in start],
        batch_bound,
        lambda weights: bound(weights, held_inputs, held_truth, held_noise),
        len(truth),
        random,
        on_progress,
    )
    means, log_variances, log_noise = (each.double().numpy() for each in trained)
    return replace(
        laplace,
        weights=means * scales,
        variances=np.exp(_LOG_PACE * log_variances) * scales**2,
        rotation=np.eye(width),
        noise_variance=math.exp(_LOG_PACE * log_noise[0]),
    )


def descend(
    start: Weights,
    batch_loss: Callable[[Weights, Tensor], Tensor],
    held_out_loss: Callable[[Weights], Tensor],
    rows: int,
    random: torch.Generator,
    on_progress: Callable[[float], None],
) -> Weights:
    """The averaged weights at their best held-out loss. `batch_loss` takes the rows' positions."""
    weights = [tensor.clone().requires_grad_() for tensor in start]
    average = [tensor.clone() for tensor in start]
    optimiser = torch.optim.Adam(weights, _LEARNING_RATE, fused=True)
    best, least, last_gain = None, math.inf, 0
    for finished in range(1, _MOST_ROUNDS + 1):
        for batch in torch.randint(rows, (_AVERAGED_STEPS, _BATCH_ROWS), generator=random):
            optimiser.zero_grad()
            with torch.enable_grad():
                batch_loss(weights, batch).backward()  # type: ignore[no-untyped-call]
            optimiser.step()
            for mean, tensor in zip(average, weights, strict=True):
                mean.lerp_(tensor.detach(), 1 / _AVERAGED_STEPS)
        loss = float(held_out_loss(average))
        if loss < least - _LEAST_GAIN:
            best, least, last_gain = [tensor.clone() for tensor in average], loss, finished
        if finished - last_gain >= _PATIENCE:
            break
        on_progress(finished / _MOST_ROUNDS)
    if best is None:
        raise EdgeuqError(
            "The head's loss on the held-out rows was never finite. Check the files for extreme "
            "values."
        )
    return best
