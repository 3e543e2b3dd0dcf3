"""The table of output kinds, and the choice of a measure among those that a head supports."""

from edgeuq.bundle import Head
from edgeuq.errors import EdgeuqError
from edgeuq.uncertainty.dirichlet import Dirichlet
from edgeuq.uncertainty.gaussian import Gaussian
from edgeuq.uncertainty.logits import Logits
from edgeuq.uncertainty.quantiles import Quantiles
from edgeuq.uncertainty.summary import Summary
from edgeuq.uncertainty.value import Value

OUTPUT_KINDS: dict[str, type[Summary]] = {
    "logits": Logits,
    "dirichlet": Dirichlet,
    "value": Value,
    "gaussian": Gaussian,
    "quantiles": Quantiles,
}


def measures_of(head: Head, calibrated: bool = False) -> tuple[str, ...]:
    return OUTPUT_KINDS[head.output.kind].measures(head, calibrated)


def choose_measure(
    method: str, heads: dict[str, Head], measure: str | None, supported: tuple[str, ...]
) -> str | None:
    """The field that fills `uncertainty`; None where the method has no measure at all."""
    if measure is None:
        return supported[0] if supported else None
    field = measure.replace("-", "_")
    if field in supported:
        return field
    others = [name for name, head in heads.items() if field in measures_of(head)]
    choices = ", ".join(name.replace("_", "-") for name in supported) or "none"
    remedy = f" For {measure}, add --method {others[0]}." if others else ""
    if field in measures_of(heads[method], calibrated=True):
        remedy = " It comes with a calibration, from: edgeuq calibrate DATA"
    if field == "novelty" or (field == "hybrid" and measures_of(heads[method])):
        remedy = " Add it with: edgeuq fit novelty TRAIN"
    raise EdgeuqError(f"The method {method} has no measure {measure!r}. It has: {choices}.{remedy}")
