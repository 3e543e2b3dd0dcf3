"""`--preprocess`: what the user's own code did around the model. docs/export.md has the keys."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from edgeuq.bundle.documents import decode, parse_json
from edgeuq.errors import OptionError, first_line
from edgeuq.spelling import option

PreprocessArgument = str | os.PathLike[str] | Mapping[str, Any] | None
Keys = TypeVar("Keys")
Scale = float | tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class TargetKeys:
    target_mean: Scale | None = None
    target_std: Scale | None = None

    def __post_init__(self) -> None:
        require_positive(self.target_std)

    def scaling(self, targets: int) -> tuple[Scale, Scale]:
        """The mean and the std, each for all targets or for every one."""

        def own(scale: Scale) -> Scale:
            if isinstance(scale, tuple) and len(scale) not in (1, targets):
                raise preprocess_fault(
                    f"scales {len(scale)} targets, and the model has {targets}", "Correct it"
                )
            return scale[0] if isinstance(scale, tuple) and len(scale) == 1 else scale

        return own(self.target_mean or 0.0), own(self.target_std or 1.0)


@dataclass(frozen=True, kw_only=True)
class ScalingKeys:
    mean: float | tuple[float, ...] | None = None
    std: float | tuple[float, ...] | None = None

    def scaling(self, width: int, unit: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """A mean and a standard deviation for each of `width` columns or channels, or neither."""
        if self.mean is None and self.std is None:
            return (), ()
        mean = np.atleast_1d(0.0 if self.mean is None else self.mean)
        std = np.atleast_1d(1.0 if self.std is None else self.std)
        if not {len(mean), len(std)} <= {1, width}:
            raise preprocess_fault(
                f"needs a mean and a std for each of the {width} {unit}", "Correct them"
            )
        if (std <= 0).any():
            raise preprocess_fault("has a std that is not positive", "Give 1 for a constant column")
        return tuple(np.resize(mean, width).tolist()), tuple(np.resize(std, width).tolist())


@dataclass(frozen=True)
class Declared:
    """The file's values. Each modality has a dataclass of its own keys."""

    values: Mapping[str, Any]

    @property
    def target(self) -> TargetKeys:
        return self._some(TargetKeys)

    def read(self, keys: type[Keys], noun: str) -> Keys:
        """Refuses the keys of other modalities."""
        usable = _names(keys) | _names(TargetKeys)
        if unused := sorted(self.values.keys() - usable):
            raise preprocess_fault(
                f"has {', '.join(unused)}, which a model of {noun} has no use for",
                f"Its keys are {', '.join(sorted(usable))}",
            )
        return self._some(keys)

    def _some(self, keys: type[Keys]) -> Keys:
        return decode(keys, {k: value for k, value in self.values.items() if k in _names(keys)})


def read_declared(argument: PreprocessArgument, known: Iterable[type]) -> Declared:
    """Checked against every modality's keys, so that a bad file costs no loading of a model."""
    if argument is None:
        return Declared({})
    name = "preprocess" if isinstance(argument, Mapping) else argument
    groups = [TargetKeys, *known]
    try:
        if isinstance(argument, Mapping):  # it may hold arrays, straight from a scaler
            content = json.dumps(dict(argument), default=lambda array: array.tolist()).encode()
        else:
            content = Path(argument).read_bytes()
        values = decode(dict[str, Any], parse_json(content))
        names = sorted({name for keys in groups for name in _names(keys)})
        if unknown := values.keys() - names:
            raise ValueError(f"{min(unknown)!r} is not one of {', '.join(names)}")
        declared = Declared({key: value for key, value in values.items() if value is not None})
        for keys in groups:
            declared._some(keys)
    except (OSError, ValueError, AttributeError) as error:
        raise OptionError(
            f"Cannot read {name}: {first_line(error)}. See {option('--preprocess')} in "
            "docs/export.md."
        ) from error
    return declared


def require_positive(*sizes: Scale | None) -> None:
    if any(size is not None and np.min(size) <= 0 for size in sizes):
        raise preprocess_fault("has a size, length or scale that is not positive", "Correct it")


def preprocess_fault(cause: str, remedy: str) -> OptionError:
    return OptionError(f"{option('--preprocess')} {cause}. {remedy}.")


def _names(keys: Any) -> set[str]:
    return {each.name for each in dataclasses.fields(keys)}
