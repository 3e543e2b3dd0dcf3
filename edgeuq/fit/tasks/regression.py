"""What training a head needs to know of a predicted number."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.errors import RowError
from edgeuq.fit.heads.examples import Encoded
from edgeuq.fit.heads.problem import (
    Basis,
    HeadTraining,
    LastLayer,
    Posterior,
    Problem,
    regression_posterior,
)
from edgeuq.uncertainty.distributions import normal_scores
from edgeuq.uncertainty.summary import Output

# Training's steps have a fixed size in the standardised target's units, and would drown less noise.
_LEAST_NOISE_STD = 0.1


def pose(train: Encoded, basis: Basis, output: Output) -> tuple[Output, Posterior]:
    if not np.ptp(train.truth):
        raise RowError("Every training row has the same target. Check the label column.")
    coordinates = basis.coordinates(train)
    output = replace(
        output, target_mean=float(train.truth.mean()), target_std=float(train.truth.std())
    )
    posterior = regression_posterior(coordinates, _standardised(train.truth, output))
    if (share := posterior.noise_variance**0.5 / _LEAST_NOISE_STD) < 1:
        output = replace(output, target_std=output.target_std * share)
        posterior = regression_posterior(coordinates, _standardised(train.truth, output))
    return output, posterior


def targets(truth: Array, output: Output) -> Array:
    return _standardised(truth, output).astype(np.float32)


def row_losses(output: Output, outputs: Tensor, truth: Tensor, noise_variance: float) -> Tensor:
    """`noise_variance` sets the scale for the kinds that do not predict one."""
    if output.kind == "quantiles":
        errors, levels = truth[:, None] - outputs, torch.tensor(output.levels)
        pinball = torch.maximum(levels * errors, (levels - 1) * errors)
        return pinball.sum(-1) / math.sqrt(noise_variance)
    squares = (truth - outputs[..., 0]).square()
    if output.kind == "value":
        return squares / (2 * noise_variance)
    return (outputs[..., 1] + squares * (-outputs[..., 1]).exp()) / 2


def last_layer(problem: Problem) -> LastLayer:
    output, noise_variance = problem.output, problem.posterior.noise_variance
    every = np.ones(output.width)
    if output.kind == "gaussian":
        return LastLayer(np.array([1, 0]), np.array([0, math.log(noise_variance)]))
    if output.kind == "quantiles":
        return LastLayer(every, math.sqrt(noise_variance) * normal_scores(output.levels))
    return LastLayer(every, 0 * every)


def _standardised(targets: Array, output: Output) -> Array:
    return (targets - output.target_mean) / output.target_std


TRAINING = HeadTraining(pose, targets, row_losses, last_layer)
