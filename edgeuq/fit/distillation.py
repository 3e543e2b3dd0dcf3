"""What teaching exits and teaching a shrunk model share. This needs PyTorch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_ODDS_WEIGHT, _CLASS_WEIGHT, _LOGIT_WEIGHT = 1.0, 0.3, 0.2
_WIDEST_GAP = 10  # in units; a class that a model masks may lie 1e9 below the rest


@contextmanager
def seeded(seed: int, threads: int | None = None) -> Iterator[None]:
    """The caller's own settings come back after."""
    before = torch.get_num_threads()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_num_threads(threads or before)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(before)


def unit_of(logits: Tensor) -> float:
    """Half of the teacher's median lead."""
    best = logits.topk(2).values
    return max(float((best[:, 0] - best[:, 1]).median()) / 2, 1e-6)


def class_losses(logits: Tensor, teacher: Tensor, unit: float) -> Tensor:
    """Cross-entropy, the error in the log-odds of the teacher's answer, and that in each logit.

    The first alone hardly tells 0.999 from 0.9999, where a model's errors differ severalfold.
    The last teaches every class from every row.
    """
    teacher = teacher.maximum(teacher.amax(1, keepdim=True) - _WIDEST_GAP * unit)
    answers = nn.functional.one_hot(teacher.argmax(1), teacher.shape[1]).bool()

    def log_odds(of: Tensor) -> Tensor:
        return (of * answers).sum(-1) - of.masked_fill(answers, -math.inf).logsumexp(-1)

    misses = ((log_odds(logits) - log_odds(teacher)) / unit).square()
    surprises = -(logits.log_softmax(-1) * teacher.softmax(1)).sum(-1)
    errors = (logits - teacher) / unit
    strays = (errors - errors.mean(-1, keepdim=True)).square().sum(-1)
    return _CLASS_WEIGHT * surprises + _ODDS_WEIGHT * misses + _LOGIT_WEIGHT * strays
