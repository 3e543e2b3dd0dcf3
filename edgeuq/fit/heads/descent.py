"""The one training loop: Adam on a running average of the weights, with early stopping."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from edgeuq.errors import EdgeuqError

_BATCH_ROWS, _LEARNING_RATE = 256, 0.005
_AVERAGED_STEPS = 25  # the average forgets at this rate, and is judged this often
_PATIENCE, _MOST_ROUNDS = 12, 120
_LEAST_GAIN = 1e-4  # in nats a row; anything smaller does not renew the patience

Weights = Sequence[Tensor]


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
