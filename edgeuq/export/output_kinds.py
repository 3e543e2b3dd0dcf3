"""`--output-kind`: the user's word for what a model's outputs are."""

from collections.abc import Callable

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import EdgeuqError
from edgeuq.uncertainty.quantiles import parse_levels

_KINDS = ("logits", "probabilities", "log-probabilities", "value")
# What may follow the colon, the default first, and how each is computed from the bundle's log.
FORMS: dict[str, dict[str, Callable[[Array], Array]]] = {
    "dirichlet": {"concentration": np.exp, "log-concentration": np.positive, "evidence": np.expm1},
    "gaussian": {"variance": np.exp, "log-variance": np.positive, "std": lambda x: np.exp(x / 2)},
}


def split_kind(kind: str) -> tuple[str, str]:
    """The kind's name, and its form or its levels."""
    name, _, form = kind.partition(":")
    if name in FORMS:
        if form and form not in FORMS[name]:
            forms = ", ".join(f"{name}:{each}" for each in FORMS[name])
            raise EdgeuqError(f"Unknown --output-kind {kind!r}. Use one of: {forms}.")
        return name, form or next(iter(FORMS[name]))
    if name != "quantiles" and kind not in _KINDS:
        kinds = ", ".join((*_KINDS, *FORMS, "quantiles:0.05,0.5,0.95"))
        raise EdgeuqError(f"Unknown --output-kind {kind!r}. Use one of: {kinds}.")
    return name, form


def regression_width(kind: str | None) -> int:
    """How many numbers a row has; 0 unless the kind is one of regression. Refuses a bad kind."""
    name, form = split_kind(kind or "logits")
    if name == "quantiles":
        return len(parse_levels(form))
    return {"value": 1, "gaussian": 2}.get(name, 0)
