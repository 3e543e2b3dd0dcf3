"""The ways of scoring that a bench compares on one bundle and device."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from edgeuq.bench.results import Settings
from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fits import is_calibrated
from edgeuq.runtime.request import Request
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

BASELINE = "softmax"
_SAMPLE_VALUES = 2**21  # held at once, however large K and the number of classes are


@dataclass(frozen=True)
class Variant:
    """A method with one choice of sampling."""

    name: str
    options: tuple[str, ...]  # the flags of `edgeuq score` that choose it
    sampling: Sampling
    default: Request  # as `edgeuq score` runs it: calibrated where it can be
    raw: Request


def make_variants(
    plain: Engine, samplings: Sequence[Sampling], staged: Engine | None = None
) -> list[Variant]:
    """The baseline, then each of those samplings that makes a difference to its method."""
    variants: dict[str, Variant] = {}
    for sampling in (Sampling(BASELINE), *samplings):
        engine = staged if staged and sampling.early_exit else plain
        name, options = sampling.method, ["--method", sampling.method]
        if SAMPLERS[engine.method(sampling).head.sampler].random:
            name += f" K={sampling.k}"
            options += ["--k", str(sampling.k)]
            options += ["--seed", str(sampling.seed)] if sampling.seed else []
        if sampling.dropout_rate is not None:
            name += f" rate={sampling.dropout_rate}"
            options += ["--dropout-rate", str(sampling.dropout_rate)]
        if engine.early_exit:
            name += " early-exit"
            options += ["--early-exit"]
        if name not in variants:
            raw = Request(engine, sampling, raw=True)
            default = Request(engine, sampling) if is_calibrated(engine.bundle, sampling) else raw
            variants[name] = Variant(name, tuple(options), sampling, default, raw)
    return list(variants.values())


def deciding(variant: Variant, settings: Settings) -> Request:
    """The calibrated request, with each decision that its calibration rows can support."""

    def request(coverage: float | None, max_error: float | None) -> Request:
        engine = variant.default.engine
        return Request(engine, variant.sampling, coverage=coverage, max_error=max_error)

    def is_supported(what: str, coverage: float | None, max_error: float | None) -> bool:
        try:
            request(coverage, max_error)
        except EdgeuqError as error:
            warnings.warn(f"Leaving out {what} for {variant.name}. {error}", EdgeuqWarning, 2)
            return False
        return True

    classifies = bool(variant.default.engine.bundle.manifest.labels)
    covers = is_supported("sets" if classifies else "intervals", settings.coverage, None)
    defers = classifies and is_supported("deferral", None, settings.max_error)
    return request(settings.coverage if covers else None, settings.max_error if defers else None)


def rows_at_once(requests: Sequence[Request]) -> int:
    values = sum(each.method.draws * each.method.head.output.width for each in requests)
    return int(min(max(_SAMPLE_VALUES // values, 1), 4096))  # the views take memory too
