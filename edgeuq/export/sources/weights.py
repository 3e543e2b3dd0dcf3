"""Fitting a state_dict to a model: every key or none."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import torch

from edgeuq.errors import EdgeuqError
from edgeuq.spelling import option
from edgeuq.tables.table import show_some

Weights = Mapping[str, torch.Tensor]

# What DataParallel and torch.compile put into the keys of whatever they wrap.
_WRAPPERS = {"module", "_orig_mod"}


def load_weights(module: torch.nn.Module, weights: Weights, name: str) -> None:
    wanted = module.state_dict(keep_vars=True)
    weights = strip_prefixes(weights, wanted)
    # safetensors stores a tensor once, under one of the names that share it.
    supplied = {id(wanted[key]) for key in weights if key in wanted}
    refuse_mismatch(
        name,
        type(module).__name__,
        missing=[key for key in wanted if id(wanted[key]) not in supplied],
        unexpected=[key for key in weights if key not in wanted],
        misshapen=[
            (key, weights[key].shape, tensor.shape)
            for key, tensor in wanted.items()
            if key in weights
            and not torch.nn.parameter.is_lazy(tensor)
            and weights[key].shape != tensor.shape
        ],
    )
    module.load_state_dict(weights, strict=False)


def are_alike(first: Weights, second: Weights) -> bool:
    """Whether both would fit one model."""
    second = strip_prefixes(second, first)
    return first.keys() == second.keys() and all(first[k].shape == second[k].shape for k in first)


def other_class_count(module: torch.nn.Module, weights: Weights) -> int | None:
    """How many classes the weights have, if that is all that sets them apart from the module."""
    wanted = module.state_dict()
    weights = strip_prefixes(weights, wanted)
    sizes = [
        (weights[key].shape, tensor.shape)
        for key, tensor in wanted.items()
        if key in weights and not torch.nn.parameter.is_lazy(tensor)
    ]
    counts = {
        saved[0] if saved and saved[1:] == own[1:] else None for saved, own in sizes if saved != own
    }
    return counts.pop() if len(counts) == 1 else None


def strip_prefixes(weights: Weights, wanted: Collection[str]) -> Weights:
    """Rename keys to the model's own, undoing wrappers and a trainer's prefix such as `model.`."""
    if set(weights) == set(wanted):
        return weights
    own_key = {_unwrapped(key): key for key in wanted}
    keys = [_unwrapped(key) for key in weights]
    prefixes = {key[: at + 1] for key in keys for at, mark in enumerate(key) if mark == "."}
    prefix = max(
        ["", *sorted(prefixes)],
        key=lambda prefix: sum(key.removeprefix(prefix) in own_key for key in keys),
    )
    stripped = [key.removeprefix(prefix) for key in keys]
    if len(set(stripped)) < len(weights):
        return weights
    return {own_key.get(k, k): v for k, v in zip(stripped, weights.values(), strict=True)}


def refuse_mismatch(
    name: str,
    class_name: str,
    *,
    missing: Iterable[str] = (),
    unexpected: Iterable[str] = (),
    misshapen: Iterable[tuple[str, Sequence[int], Sequence[int]]] = (),
) -> None:
    """`misshapen` holds a key, its shape in the file and its shape in the model."""
    shapes = [f"{key} is {list(saved)}, not {list(wanted)}" for key, saved, wanted in misshapen]
    problems = {"missing": list(missing), "unexpected": list(unexpected), "wrong shape": shapes}
    if any(problems.values()):
        found = "; ".join(f"{kind}: {listed(keys)}" for kind, keys in problems.items() if keys)
        raise EdgeuqError(
            f"The weights in {name} do not fit {class_name} ({found}). Name the model that they "
            f"were trained in with {option('--model')}."
        )


def listed(names: Iterable[str], limit: int = 6) -> str:
    return show_some(sorted(names), limit)


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)
