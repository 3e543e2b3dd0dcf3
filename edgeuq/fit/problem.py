"""What every head starts from: the rows in principal coordinates, and the Laplace posterior."""

from dataclasses import dataclass, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Output
from edgeuq.errors import EdgeuqError
from edgeuq.fit.basis import Basis, choose_basis
from edgeuq.fit.examples import Encoded, Examples
from edgeuq.fit.posterior import Posterior, classification_posterior, regression_posterior
from edgeuq.uncertainty.kinds import OUTPUT_KINDS

_DAMPING = 0.1  # of the mean variance: axes with less are not scaled up in full
# Training's steps have a fixed size in the standardised target's units, and would drown less noise.
_LEAST_NOISE_STD = 0.1


@dataclass(frozen=True, eq=False)
class Problem:
    examples: Examples
    output: Output  # of the head; a regression's holds the training targets' scale
    basis: Basis
    posterior: Posterior

    @property
    def step_scales(self) -> Array:
        """[axes, 1]: weights are trained in these units, so that one step size suits all."""
        variances = self.basis.variances
        return np.asarray(1 / np.sqrt(variances + _DAMPING / len(variances))[:, None])

    def arrays(self, rows: Encoded) -> tuple[Array, Array]:
        """The inputs of weights in those units, and the class indices or standardised targets."""
        inputs = (self.basis.coordinates(rows) * self.step_scales.T).astype(np.float32)
        if _classifies(self.output):
            return inputs, rows.truth
        return inputs, _standardised(rows.truth, self.output).astype(np.float32)


def pose_problem(examples: Examples, output: Output) -> Problem:
    train, basis = examples.known.train, choose_basis(examples.known)
    coordinates = basis.coordinates(train)
    if _classifies(output):
        own_layer = basis.least_squares(train, train.outputs)
        return Problem(examples, output, basis, classification_posterior(coordinates, own_layer))
    if not np.ptp(train.truth):
        raise EdgeuqError("Every training row has the same target. Check the label column.")
    output = replace(
        output, target_mean=float(train.truth.mean()), target_std=float(train.truth.std())
    )
    posterior = regression_posterior(coordinates, _standardised(train.truth, output))
    if (share := posterior.noise_variance**0.5 / _LEAST_NOISE_STD) < 1:
        output = replace(output, target_std=output.target_std * share)
        posterior = regression_posterior(coordinates, _standardised(train.truth, output))
    return Problem(examples, output, basis, posterior)


def _classifies(output: Output) -> bool:
    return OUTPUT_KINDS[output.kind].task == "classification"


def _standardised(targets: Array, output: Output) -> Array:
    return (targets - output.target_mean) / output.target_std
