"""The two heads that are a Gaussian over one linear layer: `laplace` and `bbb`."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgeuq.fit.heads.descent import Weights, descend
from edgeuq.fit.heads.posterior import Posterior
from edgeuq.fit.heads.problem import Problem
from edgeuq.graph.fitted_heads import NormalLayer

_FIRST_STD = 0.3  # as a share of the Laplace posterior's
_LOG_PACE = 5  # logs must move by whole units, where weights move by tenths
_HELD_OUT_DRAWS = 4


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
