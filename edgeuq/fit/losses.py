"""Each row's loss, in nats or on their scale. Outputs are [..., rows, width], truth is [rows]."""

import math

import torch
from torch import Tensor

from edgeuq.bundle import Output

# A prior network's target gives each class 1, and the true class this much more for each class.
SHARPNESS = 100
_LARGEST_LOG = 25.0


def row_losses(output: Output, outputs: Tensor, truth: Tensor, noise_variance: float) -> Tensor:
    """`noise_variance` sets the scale for the kinds of regression that do not predict one."""
    if output.kind == "logits":
        return -_of_label(outputs.log_softmax(-1), truth)
    if output.kind == "dirichlet":
        return _reverse_divergence(_concentrations(outputs), truth)
    if output.kind == "quantiles":
        errors, levels = truth[:, None] - outputs, torch.tensor(output.levels)
        pinball = torch.maximum(levels * errors, (levels - 1) * errors)
        return pinball.sum(-1) / math.sqrt(noise_variance)
    squares = (truth - outputs[..., 0]).square()
    if output.kind == "value":
        return squares / (2 * noise_variance)
    return (outputs[..., 1] + squares * (-outputs[..., 1]).exp()) / 2


def ood_losses(outputs: Tensor) -> Tensor:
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
