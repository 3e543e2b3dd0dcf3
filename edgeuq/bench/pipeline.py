"""The bench: every bundle on every device, and then the advice."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from edgeuq.atomic import refuse_to_overwrite
from edgeuq.bench.advice import recommendations
from edgeuq.bench.datasets import describe_dataset, generate_dataset, read_dataset
from edgeuq.bench.device_run import Entrant, run_on_device
from edgeuq.bench.formatting import cautions
from edgeuq.bench.machine import describe_machine
from edgeuq.bench.replacement import answers_of, compare_answers
from edgeuq.bench.results import FilePath, Results, Run, Settings, write_results
from edgeuq.bundle import Bundle, Policy, open_bundle
from edgeuq.errors import DeviceError, OptionError, RowError, warn
from edgeuq.runtime.devices.discovery import find_device
from edgeuq.runtime.devices.status import devices
from edgeuq.runtime.early_exit import STAGED_METHODS
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    ShowStep,
    as_list,
    file_of,
    name_of_rows,
    with_groups,
)
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.policy import LIMITS, Asked, as_policy, asked_among, policy_for
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.calibration import CalibrationOptions
from edgeuq.uncertainty.options import MissLimits, ScoreOptions, WidthLimits
from edgeuq.uncertainty.samplers import Sampling

_USUAL_COVERAGE, _USUAL_ERROR = 0.95, 0.05


def bench(
    data: GivenRows | None = None,
    bundle: FilePath | Sequence[FilePath] = (),
    *,
    ood: GivenRows | None = None,
    groups: GivenGroups = None,
    output: FilePath | None = None,
    device: str | Sequence[str] = (),
    method: str | Sequence[str] = (),
    k: int | Sequence[int] | None = None,
    seed: int | None = None,
    dropout_rate: float | None = None,
    early_exit: bool | None = None,
    coverage: float | None = None,
    max_error: float | None = None,
    max_miss: MissLimits | None = None,
    max_novelty: float | None = None,
    max_width: WidthLimits | None = None,
    policy: bool = True,
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    reading: ReadOptions | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> Results:
    """Measure each bundle, device and method, and write the results to `output` if it is given.

    Without labels in `data`, or without `data`, only latency is measured. Without `method`,
    all of each bundle's are; softmax always is, as the baseline. Early exit is measured wherever
    it is fitted; `early_exit` can insist on it, or leave it out. Without `device`, every one that
    works is tried. Other options that are left out come from the first policy among the bundles.
    Without one, `coverage` is 0.95, and without any limit, `max_error` is 0.05. Of two bundles,
    the second is judged as a replacement for the first.
    """
    asked = asked_among(locals() | {"method": None, "k": None})
    target = None if output is None else Path(output)
    if ood is not None and data is None:
        raise OptionError(f"{option('--ood')} needs ordinary rows to compare with. Give DATA too.")
    opened = open_bundles(as_list(bundle))
    for each in opened.values():
        each.hold()  # now, since the last one's turn may be hours away
        refuse_to_overwrite(target, file_of(data), file_of(ood), *each.places)
    if target and (target.is_dir() or not target.absolute().parent.is_dir()):
        raise OptionError(f"Cannot write {target}. Name a file in a folder that exists.")
    device_names = _distinct_devices(as_list(device))
    stored = next(
        (own for each in opened.values() if (own := policy_for(each.manifest, asked))), None
    )
    settings = _settings(stored, asked, threads, max_batch_tokens)
    for each in opened.values():
        limits = {"coverage": settings.coverage, **settings.other_limits}
        each.manifest.task.check_scoring(ScoreOptions(**limits))
    usual = replace(
        stored or Policy(), **{n: asked[n] for n in ("seed", "dropout_rate") if n in asked}
    )
    ks = as_list(() if k is None else k) or [usual.k]
    samplings = _samplings(opened, as_list(method), ks, usual.seed, usual.dropout_rate)
    if early_exit is not False:
        _add_early_exit(samplings, opened, required=bool(early_exit))
    entrants = _entrants(opened, samplings, data, ood, *with_groups(reading, groups))

    runs: list[Run] = []
    for entrant in entrants:
        show = partial(_show_step, on_progress, entrant.name)
        for name in device_names or _working_devices(entrant.bundle):
            runs.append(run_on_device(entrant, name, settings, show))
    replacement = None
    if len(entrants) == 2 and entrants[0].data.truth is not None:
        on_progress("comparing", None)
        on = {run.bundle: LoadOptions(run.device, threads, max_batch_tokens) for run in runs[::-1]}
        old, new = (answers_of(each.bundle, each.data, asked, on[each.name]) for each in entrants)
        names = entrants[0].name, entrants[1].name
        replacement = compare_answers(names, old, new, entrants[0].data)
    on_progress("", None)
    results = Results(
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        machine=describe_machine(),
        settings=settings,
        data=describe_dataset(entrants[0].data) if data is not None else None,
        ood=describe_dataset(entrants[0].ood) if entrants[0].ood else None,
        runs=tuple(runs),
        replacement=replacement,
    )
    results = replace(results, recommendations=recommendations(results))
    if target:
        write_results(results, target)
    for caution in cautions(results):
        warn(caution)
    return results


def _working_devices(bundle: Bundle) -> list[str]:
    """Those here that load this bundle and pass its check. That of `auto` comes first."""
    found = [str(open_engine(bundle, LoadOptions()).device)]
    for name in (each.name for each in devices() if each.problem is None):
        with suppress(DeviceError):
            found += [] if name in found else [str(open_engine(bundle, LoadOptions(name)).device)]
    return found


def _settings(
    stored: Policy | None, asked: Asked, threads: int | None, max_batch_tokens: int | None
) -> Settings:
    limits = {name: asked.get(name, getattr(stored or Policy(), name)) for name in LIMITS}
    if stored is None and not any(limits[name] for name in LIMITS if name != "coverage"):
        limits["max_error"] = asked.get("max_error", _USUAL_ERROR)
    limits["coverage"] = _USUAL_COVERAGE if limits["coverage"] is None else limits["coverage"]
    checked = as_policy(ScoreOptions(**limits), CalibrationOptions())
    return Settings(
        threads=threads,
        max_batch_tokens=max_batch_tokens,
        **{name: getattr(checked, name) for name in LIMITS},
    )


def open_bundles(paths: Sequence[FilePath]) -> dict[str, Bundle]:
    """Each bundle once, under a name that is its own and is not a path."""
    bundles = [open_bundle(path) for path in paths] or [open_bundle()]
    named: dict[str, Bundle] = {}
    for bundle in {each.folder.resolve(): each for each in bundles}.values():
        named[f"{bundle.name} ({len(named) + 1})" if bundle.name in named else bundle.name] = bundle
    return named


def _show_step(on_progress: ShowStep, bundle: str, step: str, fraction: float | None) -> None:
    on_progress(f"{bundle}: {step}", fraction)


def _distinct_devices(names: Sequence[str]) -> list[str]:
    """A device that is not installed is an error now, not after the others have run."""
    distinct = list(dict.fromkeys(n if n == "auto" else str(find_device(n)) for n in names))
    if "auto" in distinct and len(distinct) > 1:
        raise OptionError(
            f"{option('--device', 'auto')} may be one of the other devices. Name each, such as cpu."
        )
    return distinct


def _samplings(
    bundles: dict[str, Bundle],
    methods: Sequence[str],
    ks: Sequence[int],
    seed: int,
    dropout_rate: float | None,
) -> dict[str, list[Sampling]]:
    asked = [Sampling(method).method for method in methods]
    offered = {method for bundle in bundles.values() for method in bundle.manifest.heads}
    samplings: dict[str, list[Sampling]] = {name: [] for name in bundles}
    for name, bundle in bundles.items():
        heads = bundle.manifest.heads
        for method in asked or heads:
            if method in offered and method not in heads:
                warn(f"{name} has no method {method}: left out.")
                continue
            # A method that no bundle has stays in, for the engine to refuse with its remedy.
            rate = dropout_rate if method in heads and heads[method].sampler == "dropout" else None
            samplings[name] += [Sampling(method, k, seed, rate) for k in ks]
    rates = {sampling.dropout_rate for each in samplings.values() for sampling in each}
    if dropout_rate is not None and dropout_rate not in rates:
        raise OptionError(
            f"None of these methods samples dropout. Leave out {option('--dropout-rate')}."
        )
    return samplings


def _add_early_exit(
    samplings: dict[str, list[Sampling]], bundles: dict[str, Bundle], required: bool
) -> None:
    fitted = [name for name, bundle in bundles.items() if bundle.manifest.early_exit]
    if required and not fitted:
        raise OptionError("No bundle here has exits. Add them with: edgeuq fit exits DATA")
    for name in fitted:
        staged = [each for each in samplings[name] if each.method in STAGED_METHODS]
        samplings[name] += [replace(each, early_exit=True) for each in (Sampling(), *staged)]


def _entrants(
    bundles: dict[str, Bundle],
    samplings: dict[str, list[Sampling]],
    data: GivenRows | None,
    ood: GivenRows | None,
    reading: ReadOptions,
    groups: GivenGroups,
) -> list[Entrant]:
    manifests = [bundle.manifest for bundle in bundles.values()]
    if data is not None and len({(each.task.name, each.preprocess.kind) for each in manifests}) > 1:
        raise OptionError(
            "These bundles differ in their task or their kind of input, so one data file cannot "
            "compare them. Bench each by itself."
        )
    entrants = [
        Entrant(
            name,
            bundle,
            samplings[name],
            generate_dataset(manifest)
            if data is None
            else read_dataset(data, manifest, reading, groups=groups),
            None if ood is None else read_dataset(ood, manifest, reading, labelled=False),
        )
        for (name, bundle), manifest in zip(bundles.items(), manifests, strict=True)
    ]
    sizes = {(len(each.data), each.data.truth is None, len(each.ood or ())) for each in entrants}
    if data is not None and len(sizes) > 1:
        raise RowError(
            f"These bundles read different rows from {name_of_rows(data)}. Bench each by itself."
        )
    return entrants
