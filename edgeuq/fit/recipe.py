"""Which head to fit: a method and its options, checked against the bundle before any work."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from edgeuq.bundle import Bundle, Output
from edgeuq.bundle.manifest import Sampler
from edgeuq.errors import EdgeuqError
from edgeuq.runtime import fits
from edgeuq.runtime.engine import fittable_methods
from edgeuq.uncertainty.quantiles import parse_levels

MEMBERS, MOST_MEMBERS = 10, 100
LEVELS = (0.05, 0.5, 0.95)

_SAMPLERS: dict[str, Sampler] = {"ensemble": "members", "laplace": "normal", "bbb": "normal"}
_KINDS = {"prior": "dirichlet", "quantile": "quantiles"}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: str
    sampler: Sampler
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
        raise EdgeuqError(f"members, anchored and output_kind are for ensemble, not {method}.")
    if method != "quantile" and levels is not None:
        raise EdgeuqError("levels are for quantile. An ensemble takes them in its output kind.")
    if members is not None and not (isinstance(members, Integral) and 2 <= members <= MOST_MEMBERS):
        raise EdgeuqError(f"An ensemble has from 2 to {MOST_MEMBERS} members, not {members!r}.")
    if not isinstance(seed, Integral):
        raise EdgeuqError(f"The seed must be a whole number, not {seed!r}.")
    if levels is not None:
        output_kind = f"quantiles:{','.join(map(str, levels))}"
    output = _output(output_kind or _KINDS.get(method), len(bundle.manifest.labels))
    if output.kind == "dirichlet" and not has_ood:
        raise EdgeuqError(
            "A prior network learns to be flat on rows unlike the data. Give some with --ood FILE."
        )
    if output.kind != "dirichlet" and has_ood:
        raise EdgeuqError("Only a Dirichlet head trains on --ood. Leave it out, or fit prior.")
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
    if method not in (methods := fittable_methods(manifest)):
        task = "classifies" if manifest.labels else "predicts a number"
        raise EdgeuqError(
            f"{bundle.name} {task}, so {method!r} cannot be fitted to it. Fit one of: "
            f"{', '.join(methods)}."
        )
    fitted = [part.fitted_to.get("method") for part in fits.parts_of(bundle, fits.HEAD)]
    if method in manifest.heads and method not in fitted:
        raise EdgeuqError(
            f"{bundle.name} was exported with its own {method}, which this would discard. "
            "Export one model alone, and fit that."
        )


def _output(kind: str | None, classes: int) -> Output:
    name, colon, levels = (kind or ("logits" if classes else "gaussian")).partition(":")
    if classes and not colon and name in ("logits", "dirichlet"):
        return Output(kind="logits" if name == "logits" else "dirichlet", width=classes)
    if not classes and not colon and name in ("value", "gaussian"):
        return (
            Output(kind="value", width=1) if name == "value" else Output(kind="gaussian", width=2)
        )
    if not classes and name == "quantiles":
        ascending = tuple(sorted(parse_levels(levels))) if colon else LEVELS
        return Output(kind="quantiles", width=len(ascending), levels=ascending)
    kinds = "logits or dirichlet" if classes else "gaussian, value or quantiles:Q,Q,..."
    raise EdgeuqError(f"A head for this model cannot give {kind!r}. Use --output-kind {kinds}.")
