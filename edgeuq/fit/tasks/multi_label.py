"""What training a head needs to know of lists of labels."""

import numpy as np
import torch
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
from edgeuq.uncertainty.distributions import sigmoid
from edgeuq.uncertainty.summary import Output


def pose(train: Encoded, basis: Basis, output: Output) -> tuple[Output, Posterior]:
    own_layer, coordinates = basis.least_squares(train, train.outputs), basis.coordinates(train)
    chances = sigmoid(coordinates @ own_layer)
    curvature = np.diag((chances * (1 - chances)).sum(axis=0))
    return output, laplace_posterior(coordinates, own_layer, curvature)


def row_losses(output: Output, outputs: Tensor, truth: Tensor, noise_variance: float) -> Tensor:
    return -torch.nn.functional.logsigmoid(torch.where(truth, outputs, -outputs)).sum(-1)


def last_layer(problem: Problem) -> LastLayer:
    return LastLayer(np.ones(problem.output.width), np.zeros(problem.output.width))


TRAINING = HeadTraining(pose, lambda truth, output: truth, row_losses, last_layer)
