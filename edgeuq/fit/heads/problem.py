"""The Laplace approximation for one linear layer, with its prior set by marginal likelihood.

The coordinates [rows, axes] must be uncorrelated, as those of a `Basis` are. The features'
Kronecker factor is then diagonal already. Both priors come from MacKay's (1992) fixed point.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from edgeuq.arrays import Array
from edgeuq.fit.heads.examples import Encoded, Examples, TrainingSplit
from edgeuq.uncertainty.summary import Output

_ROUNDS = 1000
_LEAST, _MOST = 1e-10, 1e10  # bounds on a precision, for rows that are fitted exactly or not at all

_ROUNDING = 1e-11  # an axis with less of the variance than this holds only float32's errors
_LINEAR = 1e-3  # outputs are a linear function if it leaves under this share of their spread
_DAMPING = 0.1  # of the mean variance: axes with less are not scaled up in full


@dataclass(frozen=True, kw_only=True, eq=False)
class Posterior:
    weights: Array  # [axes, outputs]
    variances: Array  # [axes, outputs]: of the weights along each row of `rotation`
    rotation: Array  # [outputs, outputs]
    prior_precision: float
    noise_variance: float = 0.0  # of a regression's targets


def laplace_posterior(coordinates: Array, weights: Array, of_outputs: Array) -> Posterior:
    """Around the trained weights, with a Kronecker-factored Gauss-Newton curvature.

    `of_outputs` is the loss's curvature in the outputs, summed over the rows.
    """
    eigenvalues, vectors = np.linalg.eigh(of_outputs)
    curvature = np.outer(np.square(coordinates).mean(axis=0), eigenvalues.clip(0))
    precision, squared_length = 1.0, np.square(weights).sum()
    for _ in range(_ROUNDS):
        before, precision = precision, _ratio(_determined(curvature, precision), squared_length)
        if np.isclose(before, precision, rtol=1e-9, atol=0):
            break
    return Posterior(
        weights=weights,
        variances=1 / (curvature + precision),
        rotation=vectors.T,
        prior_precision=precision,
    )


def regression_posterior(coordinates: Array, targets: Array) -> Posterior:
    """Bayesian linear regression, for which the approximation is exact."""
    squares, products = np.square(coordinates).sum(axis=0), targets @ coordinates
    precision, noise_precision = 1.0, 1.0
    for _ in range(_ROUNDS):
        before = precision, noise_precision
        weights = products / (squares + precision / noise_precision)
        determined = _determined(noise_precision * squares, precision)
        squared_error = targets @ targets - weights @ (2 * products - squares * weights)
        precision = _ratio(determined, weights @ weights)
        noise_precision = _ratio(len(targets) - determined, squared_error)
        if np.allclose(before, (precision, noise_precision), rtol=1e-9, atol=0):
            break
    variances = 1 / (noise_precision * squares + precision)
    return Posterior(
        weights=(noise_precision * variances * products)[:, None],
        variances=variances[:, None],
        rotation=np.eye(1),
        prior_precision=precision,
        noise_variance=1 / noise_precision,
    )


def _determined(curvature: Array, precision: float) -> float:
    """How many weights the data settle, rather than the prior."""
    return float((curvature / (curvature + precision)).sum())


def _ratio(count: float, squares: float) -> float:
    return float(np.clip(count / max(squares, _LEAST), _LEAST, _MOST))


@dataclass(frozen=True, eq=False)
class Basis:
    """The features' principal axes, and a constant 1.

    They are rotated and scaled as a whole, never axis by axis. So an isotropic prior stays one, and
    directions in which the training rows hardly vary keep their prior uncertainty.
    """

    centre: Array  # [features]
    axes: Array  # [features, features]
    variances: Array  # [features + 1]: each coordinate's mean square over the training rows
    reads_outputs: bool  # whether the model's own outputs follow `last` among the features

    def coordinates(self, rows: Encoded) -> Array:
        along = (np.hstack(_blocks(rows, self.reads_outputs)) - self.centre) @ self.axes
        return np.column_stack([along, np.ones(len(along))])

    def least_squares(self, rows: Encoded, values: Array) -> Array:
        """The weights [features + 1, columns] that best give values of the training rows."""
        products = self.coordinates(rows).T @ values / len(rows)
        usable = np.where(self.variances > _ROUNDING, self.variances, np.inf)
        return np.asarray(products / usable[:, None])

    def on_features(self, weights: Array) -> Array:
        """The same function [..., features + 1, columns], of the centred features themselves."""
        return np.concatenate([self.axes @ weights[..., :-1, :], weights[..., -1:, :]], axis=-2)


def choose_basis(rows: TrainingSplit) -> Basis:
    """One in which a linear layer can give the model's own outputs, for a head to start from.

    That is `last` alone, unless it is a mean over tokens or more than a linear layer follows it.
    """
    basis = principal_basis(rows.train, reads_outputs=False)
    own_layer = basis.least_squares(rows.train, rows.train.outputs)
    errors = basis.coordinates(rows.held_out) @ own_layer - rows.held_out.outputs
    if np.square(errors).mean() <= _LINEAR**2 * rows.train.outputs.var(axis=0).mean():
        return basis
    return principal_basis(rows.train, reads_outputs=True)


def principal_basis(rows: Encoded, *, reads_outputs: bool) -> Basis:
    """Each block of features is scaled so that its rows have a mean squared length of 1."""
    blocks = _blocks(rows, reads_outputs)
    scales = np.hstack([np.full(b.shape[1], np.sqrt(b.var(axis=0).sum()) or 1.0) for b in blocks])
    features = np.hstack(blocks)
    centre = features.mean(axis=0)
    scaled = (features - centre) / scales
    variances, vectors = np.linalg.eigh(scaled.T @ scaled / len(scaled))
    return Basis(centre, vectors / scales[:, None], np.append(variances.clip(0), 1), reads_outputs)


def _blocks(rows: Encoded, reads_outputs: bool) -> list[Array]:
    return [block.astype(np.float64) for block in (rows.last, rows.outputs)[: 1 + reads_outputs]]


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
    """What training a head needs of a task."""

    pose: Callable[[Encoded, Basis, Output], tuple[Output, Posterior]]
    targets: Callable[[Array, Output], Array]  # from the truth
    # From outputs [..., rows, width], targets and a noise variance: in nats, or on their scale.
    row_losses: Callable[[Output, Tensor, Tensor, float], Tensor]
    last_layer: Callable[[Problem], LastLayer]
