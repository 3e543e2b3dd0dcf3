"""Which heads, units and channels a model could do without, and taking them out of it.

No architecture is known here. Autograd's graph suggests which layers belong together, and an
experiment decides: taking a unit out must give what silencing it gives.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

Run = Callable[[nn.Module], Tensor]  # a model's output on a few fixed rows

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d)
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.GroupNorm)
_MOST_INPUTS = 8192  # of a layer that is refitted, whose statistics take the square in memory
_LEAST_WORK = 0.005  # of the whole; a smaller group, as a classifier's own is, would save nothing
_ROUNDING = 1e-4


@dataclass(frozen=True)
class Group:
    """Units that some layers make, and that only one layer reads. All go by their names."""

    makers: tuple[str, ...]
    between: tuple[str, ...]  # what treats each channel by itself, as a batch norm does
    reader: str
    channels: int
    size: int = 1  # how many channels make a unit, as for a head of attention
    is_counted: bool = False  # whether the reader's parent holds the count as a number too

    @property
    def units(self) -> int:
        return self.channels // self.size


@dataclass(frozen=True)
class Structure:
    groups: tuple[Group, ...]
    work: Mapping[str, float]  # of each layer, in multiply-adds
    last: tuple[str, ...]  # the layers that give the model's outputs


@contextmanager
def watching(model: nn.Module, names: Iterable[str]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """Each named module's latest input and output, which no later step changes in place."""
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def hook(name: str) -> Callable[..., Tensor]:
        def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            seen[name] = inputs[0] if torch.is_grad_enabled() else inputs[0].clone(), output
            return output.clone()

        return keep

    handles = [model.get_submodule(name).register_forward_hook(hook(name)) for name in names]
    try:
        yield seen
    finally:
        for each in handles:
            each.remove()


def find_structure(model: nn.Module, run: Run) -> Structure:
    """The model's weights must ask for gradients."""
    modules = {n: m for n, m in model.named_modules() if isinstance(m, _LAYERS + _NORMS)}
    calls: Counter[str] = Counter()
    counting = [
        m.register_forward_hook(lambda *_, n=n: calls.update([n])) for n, m in modules.items()
    ]
    with watching(model, modules) as seen:
        output = run(model)
    for each in counting:
        each.remove()
    layers = [name for name in seen if isinstance(modules[name], _LAYERS)]
    work = {n: calls[n] * seen[n][1].numel() * _weight(modules[n])[0].numel() for n in layers}
    whole = [name for name in layers if not _is_per_channel(modules[name])]
    made_by = {seen[name][1].grad_fn: name for name in seen}
    sources = {name: _sources(seen[name][0], made_by, seen, whole) for name in whole}
    last = _sources(output, made_by, seen, whole)[0]
    uses = Counter([*last, *(name for makers, _ in sources.values() for name in makers)])

    groups = []
    for reader, (makers, between) in sources.items():
        members = [reader, *makers, *between]
        is_closed = makers and all(uses[name] == 1 for name in makers)
        if not is_closed or any(calls[n] > 1 or not _is_plain(modules[n]) for n in members):
            continue
        is_worth_it = sum(work[name] for name in (reader, *makers)) >= _LEAST_WORK * sum(
            work.values()
        )
        if is_worth_it and _weight(modules[reader])[0].numel() <= _MOST_INPUTS:
            widths = [
                _weight(modules[reader]).shape[1],
                *(len(_weight(modules[n])) for n in makers),
            ]
            groups.append(Group(tuple(makers), tuple(between), reader, math.gcd(*widths)))
    return Structure(tuple(_confirmed(groups, model, run)), work, tuple(last))


def _weight(module: nn.Module) -> Tensor:
    weight: Tensor = getattr(module, "weight")  # noqa: B009 (its type is unknown to mypy)
    return weight


def _is_per_channel(module: nn.Module) -> bool:
    return getattr(module, "groups", 1) == len(_weight(module)) > 1 == _weight(module).shape[1]


def _is_plain(module: nn.Module) -> bool:
    """Not a grouped convolution, nor one whose weights are computed."""
    if isinstance(module, _NORMS):
        return not isinstance(module, nn.GroupNorm) or module.num_groups == module.num_channels
    is_whole = getattr(module, "groups", 1) == 1
    return isinstance(module.weight, nn.Parameter) and (is_whole or _is_per_channel(module))


def _sources(
    value: Tensor,
    made_by: Mapping[Any, str],
    seen: Mapping[str, tuple[Tensor, Tensor]],
    whole: Sequence[str],
) -> tuple[list[str], list[str]]:
    """The nearest layers that a value comes from, and the watched modules on the way."""
    found, visited, waiting = set(), set(), [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is None or node in visited:
            continue
        visited.add(node)
        if (name := made_by.get(node)) is None:
            waiting += [earlier for earlier, _ in node.next_functions]
            continue
        found.add(name)
        waiting += [] if name in whole else [seen[name][0].grad_fn]
    ordered = [name for name in seen if name in found]
    return [n for n in ordered if n in whole], [n for n in ordered if n not in whole]


def _confirmed(groups: Sequence[Group], model: nn.Module, run: Run) -> Iterator[Group]:
    """Each with the least unit that can be taken out. Blocks repeat, so the last is tried first."""
    latest: dict[tuple[int, int], Group] = {}
    for group in groups:
        sizes = [size for size in range(1, group.channels // 2 + 1) if not group.channels % size]
        forms = [(size, is_counted) for is_counted in (False, True) for size in sizes]
        like = latest.get(kind := (len(group.makers), group.channels))
        forms = [(like.size, like.is_counted), *forms] if like else forms
        trials = (replace(group, size=size, is_counted=is_counted) for size, is_counted in forms)
        if found := next((each for each in trials if _comes_out(each, model, run)), None):
            latest[kind] = found
            yield found


@torch.no_grad()
def _comes_out(group: Group, model: nn.Module, run: Run) -> bool:
    kept = torch.tensor([at for at in range(group.units) if at != (group.units - 1) // 2])
    silenced, cut = sharing_weights(model), sharing_weights(model)
    weight = _weight(reader := silenced.get_submodule(group.reader))
    is_read = torch.zeros(weight.shape[1], device=weight.device)
    is_read[columns_of(group, kept, weight.shape[1])] = 1
    reader.weight = nn.Parameter(weight * is_read.view(-1, *[1] * (weight.ndim - 2)))
    outputs = []
    try:
        keep_units(cut, group, kept)
        for each in (silenced, cut):
            with watching(each, [group.reader]) as seen:
                run(each)
            outputs.append(seen[group.reader][1])
        return bool((outputs[0] - outputs[1]).abs().max() <= _ROUNDING * outputs[0].abs().max())
    except Exception:  # any module may object to a new size in its own way
        return False


def sharing_weights(model: nn.Module) -> nn.Module:
    tensors = (*model.parameters(), *model.buffers())
    return copy.deepcopy(model, {id(each): each for each in tensors})


def columns_of(group: Group, units: Tensor, width: int) -> Tensor:
    """Among the reader's inputs. After a flattening, each channel is a stretch of them."""
    size = width // group.units
    return (units[:, None] * size + torch.arange(size)).flatten()


def keep_units(model: nn.Module, group: Group, units: Tensor) -> None:
    """It gives the modules new tensors, and changes none that they had."""
    channels = columns_of(group, units, group.channels)
    for module in map(model.get_submodule, (*group.makers, *group.between)):
        tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers())
        for name, tensor in tensors.items():
            if tensor.ndim:  # one layer may make queries, keys and values, each after the other
                own = (
                    torch.unflatten(tensor, 0, (-1, group.channels))[:, channels]
                    .flatten(0, 1)
                    .detach()
                )
                setattr(
                    module, name, nn.Parameter(own) if isinstance(tensor, nn.Parameter) else own
                )
        sizes = ["out_features", "out_channels", "num_features", "num_channels", "num_groups"]
        sizes += ["groups", "in_channels"] * (getattr(module, "groups", 1) > 1)
        for name in (name for name in sizes if hasattr(module, name)):
            setattr(module, name, getattr(module, name) * len(units) // group.units)
    weight = _weight(reader := model.get_submodule(group.reader))
    reader.weight = nn.Parameter(weight[:, columns_of(group, units, weight.shape[1])].detach())
    setattr(reader, "in_features" if weight.ndim == 2 else "in_channels", _weight(reader).shape[1])
    if group.is_counted:
        parent = model.get_submodule(group.makers[0].rpartition(".")[0])
        for name, value in vars(parent).items():
            if type(value) is int and value == group.channels:
                setattr(parent, name, len(channels))
            elif type(value) is int and value == group.units and not name.endswith(("dim", "size")):
                setattr(parent, name, len(units))
