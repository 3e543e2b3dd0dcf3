"""The Laplace approximation for one linear layer, with its prior set by marginal likelihood.

The coordinates [rows, axes] must be uncorrelated, as those of a `Basis` are. The features'
Kronecker factor is then diagonal already. Both priors come from MacKay's (1992) fixed point.
"""

from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array

_ROUNDS = 1000
_LEAST, _MOST = 1e-10, 1e10  # bounds on a precision, for rows that are fitted exactly or not at all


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
