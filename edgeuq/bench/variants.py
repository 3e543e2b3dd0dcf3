"""The ways of scoring that a bench compares on one bundle and device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from edgeuq.bench.results import Settings
from edgeuq.bench.tasks import JUDGES
from edgeuq.errors import EdgeuqError, warn
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import is_calibrated
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

BASELINE = "softmax"


@dataclass(frozen=True)
class Variant:
    """A method with one choice of sampling."""

    name: str
    options: tuple[str, ...]  # the flags of `edgeuq score` that choose it
    sampling: Sampling
    default: ScorePlan  # as `edgeuq score` runs it: calibrated where it can be
    raw: ScorePlan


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
            raw = make_plan(engine, ScoreOptions(sampling, raw=True))
            default = raw
            if is_calibrated(engine.bundle, sampling):
                default = make_plan(engine, ScoreOptions(sampling))
            variants[name] = Variant(name, tuple(options), sampling, default, raw)
    return list(variants.values())


def deciding(variant: Variant, settings: Settings) -> ScorePlan:
    """The calibrated plan, with each decision that its calibration rows can support."""
    plan = variant.default

    def refusal(**more: Any) -> EdgeuqError | None:
        nonlocal plan
        try:
            plan = make_plan(plan.engine, replace(plan.options, **more))
        except EdgeuqError as error:
            return error
        return None

    if why_not := refusal(coverage=settings.coverage):
        what = JUDGES[plan.bundle.manifest.task.name].covers_with
        warn(f"Leaving out {what} for {variant.name}. {why_not}")
    if why_not := refusal(**settings.other_limits):
        warn(f"Leaving out the limits for {variant.name}. {why_not}")
    else:  # a limit on errors that is refused needs no warning: the results give the nearest one
        refusal(max_error=settings.max_error)
    return plan
