"""What every head starts from: the rows in principal coordinates, and the Laplace posterior."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.fit.heads.basis import Basis, choose_basis
from edgeuq.fit.heads.examples import Encoded, Examples
from edgeuq.fit.heads.posterior import Posterior
from edgeuq.folders import module_for
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.summary import Output

_DAMPING = 0.1  # of the mean variance: axes with less are not scaled up in full


@dataclass(frozen=True, eq=False)
class Problem:
    examples: Examples
    output: Output  # of the head; a regression's holds the training targets' scale
    basis: Basis
    posterior: Posterior
    training: "HeadTraining"

    @property
    def step_scales(self) -> Array:
        """[axes, 1]: weights are trained in these units, so that one step size suits all."""
        variances = self.basis.variances
        return np.asarray(1 / np.sqrt(variances + _DAMPING / len(variances))[:, None])

    def arrays(self, rows: Encoded) -> tuple[Array, Array]:
        """The inputs of weights in those units, and the targets that the losses take."""
        inputs = (self.basis.coordinates(rows) * self.step_scales.T).astype(np.float32)
        return inputs, self.training.targets(rows.truth, self.output)


@dataclass(frozen=True, eq=False)
class LastLayer:
    """How a network's outputs start, and what else their kind asks of it."""

    copies: Array  # [outputs]: 1 for each that takes the linear layer's result
    bias: Array  # [outputs]
    softplus: bool = False
    ood_losses: Callable[[Tensor], Tensor] | None = None  # for rows out of distribution


@dataclass(frozen=True)
class HeadTraining:
    """What a task's `fit.py` offers, as `TRAINING`."""

    pose: Callable[[Encoded, Basis, Output], tuple[Output, Posterior]]
    targets: Callable[[Array, Output], Array]  # from the truth
    # From outputs [..., rows, width], targets and a noise variance: in nats, or on their scale.
    row_losses: Callable[[Output, Tensor, Tensor, float], Tensor]
    last_layer: Callable[[Problem], LastLayer]


def pose_problem(examples: Examples, output: Output) -> Problem:
    training: HeadTraining = module_for("fit", TASK_OF_KIND[output.kind]).TRAINING
    basis = choose_basis(examples.known)
    output, posterior = training.pose(examples.known.train, basis, output)
    return Problem(examples, output, basis, posterior, training)
