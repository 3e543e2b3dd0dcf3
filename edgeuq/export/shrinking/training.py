"""Distilling the original into the pruned model, on its blocks' outputs and its own."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from edgeuq.export.shrinking.structure import watching
from edgeuq.export.shrinking.teacher import Feed, Teacher
from edgeuq.fit.distillation import class_losses, unit_of

_RATE = 1.2e-3  # of a weight's size, so that it suits any layer
_LEAST_SIZE = 0.02
_STATE_WEIGHT = 3.0
_SCALING_BATCHES = 8


def distil(
    student: nn.Module,
    teacher: Teacher,
    compared: Sequence[str],
    feeds: Iterator[Feed],
    steps: int,
    show: Callable[[float], None],
) -> None:
    """`compared` are the layers whose inputs kept their width. Dropout stays off throughout."""
    weights = _own_weights(student)
    if teacher.has_fast_halves:
        for layer in (m for m in teacher.model.modules() if type(m) in (nn.Linear, nn.Conv2d)):
            layer.bfloat16()  # once, and not for every batch

    def run(model: nn.Module, feed: Feed) -> tuple[Tensor, list[Tensor]]:
        with (
            teacher.in_halves(),
            watching(model, {*compared, *teacher.last}) as seen,
        ):
            teacher.call(model, feed)
        states = [seen[name][0] for name in compared]
        if teacher.mask is not None:
            is_token = feed[teacher.mask].bool()
            states = [s[is_token] if s.shape[:-1] == is_token.shape else s for s in states]
        return teacher.outputs(seen), [each.float() for each in states]

    with torch.no_grad():
        some = torch.cat([run(teacher.model, next(feeds))[0] for _ in range(_SCALING_BATCHES)])
    output_loss = _output_loss(some, teacher.gives_logits(some))
    rates = [
        _RATE * max(float(w.detach().square().mean().sqrt()), _LEAST_SIZE * (w.ndim < 2), 1e-6)
        for w in weights
    ]
    optimiser = torch.optim.Adam(
        [{"params": [each]} for each in weights], betas=(0.9, 0.98), fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, rates, steps, pct_start=0.05, anneal_strategy="linear", cycle_momentum=False
    )
    for step in range(steps):
        show(step / steps)
        optimiser.zero_grad()
        with torch.no_grad():
            outputs, states = run(teacher.model, feed := next(feeds))
        own_outputs, own_states = run(student, feed)
        strays = [_stray(own, state) for own, state in zip(own_states, states, strict=True)]
        loss = output_loss(own_outputs, outputs) + _STATE_WEIGHT * sum(strays) / max(len(strays), 1)
        torch.autograd.backward(loss)
        if nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
            optimiser.step()
        schedule.step()


def _own_weights(student: nn.Module) -> list[nn.Parameter]:
    """Copies, since the student shares them with its teacher. Words keep their vectors, or those
    that the rows lack would fall out of step with the others."""
    weights = []
    for module in student.modules():
        is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        for name, weight in list(module.named_parameters(recurse=False)):
            is_trained = weight.is_floating_point() and not is_table
            own = weight.detach().clone() if is_trained else weight.detach()
            setattr(module, name, copied := nn.Parameter(own, requires_grad=is_trained))
            weights += [copied] if is_trained else []
    return weights


def _output_loss(some: Tensor, are_logits: bool) -> Callable[[Tensor, Tensor], Tensor]:
    if not are_logits:
        spread = some.std(dim=0).clamp(min=1e-6)
        return lambda own, taught: ((own - taught) / spread).square().mean()
    unit = unit_of(some)
    # Against that of a student that ignores its input, so that it weighs alike for any classes.
    worst = class_losses(some.mean(0).expand_as(some), some, unit) - class_losses(some, some, unit)
    scale = max(float(worst.mean()), 1e-6)
    return lambda own, taught: class_losses(own, taught, unit).mean() / scale


def _stray(own: Tensor, taught: Tensor) -> Tensor:
    return nn.functional.mse_loss(own, taught) / taught.var().clamp(min=1e-12)
