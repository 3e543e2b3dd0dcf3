"""What training a head needs to know of classes."""

import math

import numpy as np
from torch import Tensor

from edgeuq.fit.heads.examples import Encoded
from edgeuq.fit.heads.problem import (
    Basis,
    HeadTraining,
    LastLayer,
    Posterior,
    Problem,
    laplace_posterior,
)
from edgeuq.uncertainty.distributions import softmax
from edgeuq.uncertainty.summary import Output

# A prior network's target gives each class 1, and the true class this much more for each class.
SHARPNESS = 100
_LARGEST_LOG = 25.0


def pose(train: Encoded, basis: Basis, output: Output) -> tuple[Output, Posterior]:
    own_layer = basis.least_squares(train, train.outputs)
    coordinates = basis.coordinates(train)
    probabilities = softmax(coordinates @ own_layer)
    curvature = np.diag(probabilities.sum(axis=0)) - probabilities.T @ probabilities
    return output, laplace_posterior(coordinates, own_layer, curvature)


def row_losses(output: Output, outputs: Tensor, truth: Tensor, noise_variance: float) -> Tensor:
    if output.kind == "dirichlet":
        return _reverse_divergence(_concentrations(outputs), truth)
    return -_of_label(outputs.log_softmax(-1), truth)


def last_layer(problem: Problem) -> LastLayer:
    every = np.ones(problem.output.width)
    if problem.output.kind != "dirichlet":
        return LastLayer(every, 0 * every)
    usual_top = np.median(problem.examples.known.train.outputs.max(axis=1))
    bias = every * (math.log(SHARPNESS * len(every)) - usual_top)
    return LastLayer(every, bias, softplus=True, ood_losses=_ood_losses)


def _ood_losses(outputs: Tensor) -> Tensor:
    """How far a prior network's Dirichlet is from the flat one, for each degree of freedom."""
    return _from_flat(_concentrations(outputs)) / (outputs.shape[-1] - 1)


def _reverse_divergence(concentrations: Tensor, labels: Tensor) -> Tensor:
    """KL(head, target), but for a constant and a factor (Malinin and Gales 2019).

    The other direction would fit a flat Dirichlet wherever classes overlap.
    """
    expected_log = _of_label(concentrations, labels).digamma() - concentrations.sum(-1).digamma()
    return _from_flat(concentrations) / (SHARPNESS * concentrations.shape[-1]) - expected_log


def _from_flat(concentrations: Tensor) -> Tensor:
    total = concentrations.sum(-1)
    expected_logs = concentrations.digamma() - total.digamma()[..., None]
    normaliser = total.lgamma() - concentrations.lgamma().sum(-1)
    flat = math.lgamma(concentrations.shape[-1])
    return normaliser - flat + ((concentrations - 1) * expected_logs).sum(-1)


def _concentrations(outputs: Tensor) -> Tensor:
    """At least 1, so that flat is the least sure. The graph gives their logs, by a softplus."""
    return 1 + outputs.double().clamp(max=_LARGEST_LOG).exp()


def _of_label(values: Tensor, labels: Tensor) -> Tensor:
    return values.gather(-1, labels.expand(values.shape[:-1])[..., None])[..., 0]


TRAINING = HeadTraining(pose, lambda truth, output: truth, row_losses, last_layer)
