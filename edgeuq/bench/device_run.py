"""Everything that is measured for one bundle on one device."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edgeuq.bench.footprint import Workload, folder_of, measure_footprint
from edgeuq.bench.formatting import metric_title
from edgeuq.bench.latency import measure_latency, timing_sample
from edgeuq.bench.placement import heavy_nodes_on_cpu
from edgeuq.bench.quality import measure_quality
from edgeuq.bench.results import ExitCount, Latency, MethodResult, Run, Settings
from edgeuq.bench.tasks import JUDGES
from edgeuq.bench.tasks.judge import Judgement
from edgeuq.bench.variants import deciding, make_variants
from edgeuq.bundle import Bundle
from edgeuq.errors import holding_warnings
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.fitted_parts import calibration_key, rows_seen_in_fitting
from edgeuq.runtime.inputs import ShowStep
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.policy import LIMITS, rules_for
from edgeuq.tables import Rows
from edgeuq.tasks.task import warn_if_near_chance
from edgeuq.uncertainty.exits import EXIT
from edgeuq.uncertainty.samplers import Sampling

_ROWS_AT_EXITS = 2000  # enough for each share to lie within two points


@dataclass(frozen=True)
class Entrant:
    """A bundle, with what it is to be measured on."""

    name: str  # its folder's, numbered if another bundle's folder has the same name
    bundle: Bundle
    samplings: Sequence[Sampling]
    data: Rows
    ood: Rows | None


@dataclass(frozen=True)
class _Measured:
    """A variant's figures, which outlive its engine."""

    name: str
    options: tuple[str, ...]
    sampling: Sampling
    latency: Latency
    raw: Judgement | None
    calibrated: Judgement | None


def run_on_device(
    entrant: Entrant, device_name: str, settings: Settings, on_progress: ShowStep
) -> Run:
    bundle, sample = entrant.bundle, timing_sample(entrant.data)
    on_progress("loading", None)
    loading = LoadOptions(device_name, settings.threads, settings.max_batch_tokens)
    engine = open_engine(bundle, loading)
    device = engine.device
    truncated = _count_truncated(engine, entrant.data), _count_truncated(engine, entrant.ood)
    measured, exits = _measure(engine, entrant, sample, settings, on_progress)
    misplaced = {}
    if not device.is_processor:
        row = sample.take(np.arange(1)).inputs
        misplaced = heavy_nodes_on_cpu(engine, [each.sampling for each in measured], row)
    del engine
    gc.collect()  # a small device cannot hold the model here and in the next process too

    methods: list[MethodResult] = []
    for each in measured:
        on_progress("measuring memory", len(methods) / len(measured))
        rows = sample.take(np.arange(each.latency.batch_rows))
        own = loading._replace(device=str(device), early_exit=each.sampling.early_exit)
        with folder_of(bundle) as folder:
            footprint = measure_footprint(Workload(folder, own, each.sampling, rows))
        methods.append(
            MethodResult(
                name=each.name,
                method=each.sampling.method,
                options=each.options,
                latency=each.latency,
                footprint=footprint,
                raw=each.raw.quality if each.raw else None,
                calibrated=each.calibrated.quality if each.calibrated else None,
                policy_measure=_policy_measure(bundle, each.sampling, settings),
            )
        )
    is_judged = measured[0].raw is not None
    metric = JUDGES[bundle.manifest.task.name].predictions.metrics[0]
    if measured[0].raw and (figure := measured[0].raw.quality.metrics.get(metric)):
        title = f"{metric_title(metric)} of {entrant.name}"
        warn_if_near_chance(title, figure.value, bundle.manifest.labels)
    return Run(
        bundle=entrant.name,
        weights_id=bundle.weights_id,
        precision=bundle.manifest.precision,
        task=bundle.manifest.task.name,
        device=str(device),
        provider=device.provider.name,  # a session that does not get it refuses to open
        has_policy=bundle.manifest.policy is not None,
        truncated=truncated[0],
        ood_truncated=truncated[1],
        rows_seen_in_fitting=rows_seen_in_fitting(bundle, entrant.data.inputs) if is_judged else 0,
        heavy_nodes_on_cpu=misplaced,
        methods=tuple(methods),
        exits=exits,
    )


def _policy_measure(bundle: Bundle, sampling: Sampling, settings: Settings) -> str | None:
    if (policy := bundle.manifest.policy) is None:
        return None
    with holding_warnings():
        rules = rules_for(bundle, {})
    is_same = calibration_key(bundle, sampling) == calibration_key(bundle, rules.sampling)
    is_same &= all(getattr(policy, n) == getattr(settings, n) for n in LIMITS if n != "coverage")
    return (
        (rules.measure or "") if is_same and policy.coverage in (None, settings.coverage) else None
    )


def _count_truncated(engine: Engine, dataset: Rows | None) -> int:
    """Preprocessing every row also finds most bad ones before the long work starts."""
    count = 0
    for piece in dataset.pieces(4096) if dataset else ():
        with piece.naming_bad_rows():
            count += engine.prepare(piece.inputs).truncated
    return count


def _measure(
    engine: Engine, entrant: Entrant, sample: Rows, settings: Settings, on_progress: ShowStep
) -> tuple[list[_Measured], tuple[ExitCount, ...]]:
    staged = None
    if any(sampling.early_exit for sampling in entrant.samplings):
        loading = LoadOptions(str(engine.device), settings.threads, settings.max_batch_tokens, True)
        staged = open_engine(entrant.bundle, loading)
    variants = make_variants(engine, entrant.samplings, staged)
    judged: dict[tuple[str, bool], Judgement] = {}
    if entrant.data.truth is not None or entrant.ood:
        plans = {(variant.name, False): variant.raw for variant in variants}
        plans |= {(v.name, True): deciding(v, settings) for v in variants if v.default.calibrated}
        found = measure_quality(
            list(plans.values()), entrant.data, entrant.ood, settings, on_progress
        )
        judged = dict(zip(plans, found, strict=True))
    on_progress("timing", None)
    latencies = measure_latency([variant.default for variant in variants], sample)
    measured = [
        _Measured(
            variant.name,
            variant.options,
            variant.sampling,
            latency,
            judged.get((variant.name, False)),
            judged.get((variant.name, True)),
        )
        for variant, latency in zip(variants, latencies, strict=True)
    ]
    return measured, _count_exits(staged, sample, on_progress) if staged else ()


def _count_exits(staged: Engine, sample: Rows, on_progress: ShowStep) -> tuple[ExitCount, ...]:
    on_progress("counting exits", None)
    manifest, taken = staged.bundle.manifest, []
    assert manifest.early_exit is not None
    for piece in sample.take(np.arange(min(len(sample), _ROWS_AT_EXITS))).pieces(256):
        with piece.naming_bad_rows():
            (draws,) = staged.draw(
                staged.prepare(piece.inputs), (staged.method(Sampling()),), (EXIT,)
            )
        taken += draws.views[EXIT].tolist()
    depths = (*(each.block for each in manifest.early_exit.exits), manifest.full_depth)
    return tuple(ExitCount(exit=depth, rows=taken.count(depth)) for depth in depths)
