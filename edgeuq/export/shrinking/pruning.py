"""Choosing the units to keep, and refitting the layers that read them by least squares.

A unit is worth what it restores of its reader's output, in the directions and at the positions
that move the model's own prediction (Kwon et al. 2022; He, Zhang and Sun 2017).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from edgeuq.export.shrinking.structure import Group, Structure, columns_of, keep_units, watching
from edgeuq.export.shrinking.teacher import Feed, Teacher

_MOST_POSITIONS = 1024  # of one batch
_RIDGE = 1e-3  # as a share of an input's mean variance
_EVEN_SHARE = 0.3  # of the directions' weight, since later layers change too
_CANDIDATES = 4  # for each unit of a step
_STEPS = ((512, 32), (128, 16), (32, 8), (16, 4))  # from so many channels, widths that suit kernels


class Moments:
    """Of one reader's inputs, with each position weighted by its gradient."""

    def __init__(self, reader: nn.Module) -> None:
        self._reader = reader
        weight = reader.get_parameter("weight").detach().flatten(1)
        self.weight, (outputs, inputs) = weight, weight.shape
        self._squares, self._sum = weight.new_zeros(inputs, inputs), weight.new_zeros(inputs)
        self._total, self._directions = 0.0, weight.new_zeros(outputs, outputs)
        self._origin: Tensor | None = None  # near the mean, so that squares lose no digits

    def add(self, given: Tensor, gradient: Tensor) -> None:
        inputs, gradient = _by_position(self._reader, given.detach(), gradient)
        sizes = gradient.float().norm(dim=1)
        chosen = sizes.nonzero()[:, 0]
        share = max(len(chosen) / _MOST_POSITIONS, 1)
        chosen = chosen[torch.randperm(len(chosen))[:_MOST_POSITIONS]]
        if not len(chosen):
            return
        inputs, gradient, sizes = (
            inputs[chosen].float(),
            gradient[chosen].float(),
            share * sizes[chosen],
        )
        self._origin = inputs.mean(0) if self._origin is None else self._origin
        inputs = inputs - self._origin
        self._squares.addmm_((inputs * sizes[:, None]).T, inputs)
        self._sum += sizes @ inputs
        self._total += float(sizes.sum())
        self._directions.addmm_(gradient.T, gradient, alpha=share)

    def mean(self) -> Tensor:
        return self._sum if self._origin is None else self._origin + self._sum / self._total

    def covariance(self) -> Tensor:
        offset = self._sum / (self._total or 1)
        covariance = self._squares / (self._total or 1) - torch.outer(offset, offset)
        covariance.diagonal().add_(_RIDGE * covariance.diagonal().mean() + 1e-20)
        return covariance

    def telling_outputs(self) -> Tensor:
        """The weights, scaled so that a squared error in their outputs is one in the prediction."""
        directions = (1 - _EVEN_SHARE) * self._directions.double()
        directions.diagonal().add_(_EVEN_SHARE * self._directions.diagonal().mean() + 1e-30)
        root: Tensor = torch.linalg.cholesky(directions)
        return root.T.float() @ self.weight


def _by_position(reader: nn.Module, given: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """[positions, inputs] and [positions, outputs]. A convolution's inputs are its patches."""
    if not isinstance(reader, nn.Conv1d | nn.Conv2d):
        return given.flatten(0, -2), gradient.flatten(0, -2)
    mode = "constant" if reader.padding_mode == "zeros" else reader.padding_mode
    patches = nn.functional.pad(given, reader._reversed_padding_repeated_twice, mode)
    sizes = zip(reader.kernel_size, reader.stride, reader.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(sizes, 2):
        patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    rank = len(reader.kernel_size)
    return patches.movedim(1, rank + 1).flatten(0, rank).flatten(1), gradient.movedim(
        1, -1
    ).flatten(0, -2)


def measure(teacher: Teacher, structure: Structure, feeds: Iterable[Feed]) -> dict[Group, Moments]:
    moments = {each: Moments(teacher.model.get_submodule(each.reader)) for each in structure.groups}
    readers = [each.reader for each in structure.groups]
    for feed in feeds:
        with teacher.in_halves(), watching(teacher.model, {*readers, *structure.last}) as seen:
            teacher.call(teacher.model, feed)
        prediction = teacher.prediction(teacher.outputs(seen))
        outputs = [seen[name][1] for name in readers]
        gradients = torch.autograd.grad(prediction, outputs, materialize_grads=True)
        for (group, own), gradient in zip(moments.items(), gradients, strict=True):
            own.add(seen[group.reader][0], gradient)
    return moments


@dataclass(frozen=True)
class Ranking:
    order: Tensor  # of the units, with the best first
    gains: Sequence[float]  # what each restores, after those before it


class _Unexplained:
    """What is left of some units' covariance, and of what they tell, once others are known."""

    def __init__(self, covariance: Tensor, outputs: Tensor, size: int, floor: Tensor) -> None:
        self.covariance, self.outputs, self._size, self._floor = covariance, outputs, size, floor

    def worth(self) -> Tensor:
        """What each unit would restore."""
        size, count = self._size, len(self.covariance) // self._size
        own = self.covariance.view(count, size, count, size).diagonal(dim1=0, dim2=2).movedim(2, 0)
        outputs = self.outputs.view(count, size, -1)
        if size == 1:
            return (outputs.square().sum((1, 2)) / own.flatten().clamp(min=self._floor)).cpu()
        return self._whitened(own, outputs).square().sum((1, 2)).nan_to_num(0, 0).cpu()

    def know(self, units: Tensor) -> None:
        at = self._columns(units)
        rows = self.covariance[at]
        shared, outputs = (self._whitened(rows[:, at], each) for each in (rows, self.outputs[at]))
        self.covariance.addmm_(shared.T, shared, alpha=-1)
        self.outputs.addmm_(shared.T, outputs, alpha=-1)

    def among(self, units: Tensor) -> "_Unexplained":
        at = self._columns(units)
        return _Unexplained(self.covariance[at][:, at], self.outputs[at], self._size, self._floor)

    def _columns(self, units: Tensor) -> Tensor:
        return (units[:, None] * self._size + torch.arange(self._size)).flatten()

    def _whitened(self, covariance: Tensor, values: Tensor) -> Tensor:
        floor = self._floor * torch.eye(covariance.shape[-1], device=covariance.device)
        root = torch.linalg.cholesky_ex(covariance + floor).L
        whitened: Tensor = torch.linalg.solve_triangular(root, values, upper=False)
        return whitened


def rank_units(group: Group, moments: Moments) -> Ranking:
    """Greedily. Each step's units are chosen among the best few, which is many times quicker."""
    covariance, step = moments.covariance(), step_of(group)
    floor = 0.1 * _RIDGE * covariance.diagonal().mean()  # above what rounding leaves
    outputs = covariance @ moments.telling_outputs().T
    whole = _Unexplained(covariance, outputs, len(covariance) // group.units, floor)
    order: list[int] = []
    gains: list[float] = []
    while left := group.units - len(order):
        worth = whole.worth().index_fill(0, torch.tensor(order, dtype=torch.long), -1)
        candidates = worth.topk(min(_CANDIDATES * step, left)).indices
        few, chosen = whole.among(candidates), list[int]()
        while len(chosen) < min(step, left):
            worth = few.worth().index_fill(0, torch.tensor(chosen, dtype=torch.long), -1)
            chosen.append(int(worth.argmax()))
            gains.append(float(worth.max()))
            few.know(torch.tensor(chosen[-1:]))
        whole.know(candidates[chosen])
        order += candidates[chosen].tolist()
    return Ranking(torch.tensor(order), gains)


def step_of(group: Group) -> int:
    """In units, and the fewest that are kept."""
    channels = next((step for least, step in _STEPS if group.channels >= least), 1)
    return math.ceil(channels / group.size)


def work_with(structure: Structure, kept: Mapping[Group, int]) -> float:
    """The layers' multiply-adds."""
    work = dict(structure.work)
    for group, units in kept.items():
        for name in {*group.makers, *group.between, group.reader} & work.keys():
            work[name] *= units / group.units
    return sum(work.values())


def share_out(
    structure: Structure, rankings: Mapping[Group, Ranking], allowed: float
) -> dict[Group, int]:
    """How many units each keeps: a step at a time goes from where it costs least for its work."""
    kept = {group: group.units for group in rankings}
    while (work := work_with(structure, kept)) > allowed:

        def price(group: Group, work: float = work) -> float:
            fewer = _a_step_fewer(group, kept[group])
            saved = work - work_with(structure, kept | {group: fewer})
            return sum(rankings[group].gains[fewer : kept[group]]) / saved

        group = min((each for each in kept if kept[each] > step_of(each)), key=price)
        kept[group] = _a_step_fewer(group, kept[group])
    return kept


def _a_step_fewer(group: Group, units: int) -> int:
    return (units - 1) // step_of(group) * step_of(group)


@torch.no_grad()
def prune(
    model: nn.Module,
    units: Mapping[Group, Tensor],
    moments: Mapping[Group, Moments],
) -> None:
    """Each reader is first refitted to give its old outputs from the units that stay."""
    for group, kept in units.items():
        own, reader = moments[group], model.get_submodule(group.reader)
        covariance, mean = own.covariance().double(), own.mean().double()
        columns = columns_of(group, kept, len(covariance))
        if reader.bias is None:  # the mean must then come from the inputs too
            covariance += torch.outer(mean, mean)
        old, new = own.weight.double(), torch.zeros_like(own.weight)
        fitted = torch.linalg.solve(covariance[columns][:, columns], covariance[columns] @ old.T).T
        new[:, columns] = fitted.float()
        if reader.bias is not None:
            shift = (old @ mean - fitted @ mean[columns]).float()
            reader.bias = nn.Parameter(reader.get_parameter("bias") + shift)
        reader.weight = nn.Parameter(new.view_as(reader.get_parameter("weight")))
    for group, kept in units.items():
        keep_units(model, group, kept)
