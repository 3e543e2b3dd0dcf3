"""Which head to fit: a method and its options, checked against the bundle before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from edgeuq.bundle import Bundle
from edgeuq.bundle.manifest import SamplerName
from edgeuq.errors import OptionError
from edgeuq.runtime import fitted_parts
from edgeuq.spelling import option
from edgeuq.uncertainty.summary import Output

MEMBERS, MOST_MEMBERS = 10, 100

_SAMPLERS: dict[str, SamplerName] = {"ensemble": "members", "laplace": "normal", "bbb": "normal"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str
    sampler: SamplerName
    output: Output
    members: int
    anchored: bool
    seed: int


def make_recipe(
    bundle: Bundle,
    method: str,
    *,
    has_ood: bool = False,
    members: int | None = None,
    anchored: bool = True,
    output_kind: str | None = None,
    levels: Sequence[float] | None = None,
    seed: int = 0,
) -> Recipe:
    _check_method(bundle, method)
    if method != "ensemble" and (members is not None or output_kind is not None or not anchored):
        raise OptionError(
            f"{option('--members')}, {option('--no-anchor')} and {option('--output-kind')} are "
            f"for ensemble, not {method}."
        )
    if method != "quantile" and levels is not None:
        raise OptionError(
            f"{option('--levels')} is for quantile. An ensemble takes them in "
            f"{option('--output-kind')}."
        )
    if members is not None and not (isinstance(members, Integral) and 2 <= members <= MOST_MEMBERS):
        raise OptionError(f"An ensemble has from 2 to {MOST_MEMBERS} members, not {members!r}.")
    if not isinstance(seed, Integral):
        raise OptionError(f"{option('--seed')} must be a whole number, not {seed!r}.")
    if levels is not None:
        output_kind = f"quantiles:{','.join(map(str, levels))}"
    output = bundle.manifest.task.head_output(method, output_kind, bundle.manifest.labels, has_ood)
    return Recipe(
        method=method,
        sampler=_SAMPLERS.get(method, "none"),
        output=output,
        members=int(members or MEMBERS) if method == "ensemble" else 1,
        anchored=anchored,
        seed=int(seed),
    )


def _check_method(bundle: Bundle, method: str) -> None:
    manifest = bundle.manifest
    if method not in (methods := manifest.task.fittable):
        raise OptionError(
            f"{bundle.name} {manifest.task.does}, so {method!r} cannot be fitted to it. "
            f"Fit one of: {', '.join(methods)}."
        )
    fitted = [
        part.fitted_to.get("method") for part in fitted_parts.parts_of(bundle, fitted_parts.HEAD)
    ]
    if method in manifest.heads and method not in fitted:
        raise OptionError(
            f"{bundle.name} was exported with its own {method}, which this would discard. "
            "Export one model alone, and fit that."
        )
