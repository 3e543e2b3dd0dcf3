"""From a model and its rows to a bundle with a policy: choose without labels, then test."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edgeuq.bench import bench, report
from edgeuq.bench.advice import only_the_policy
from edgeuq.building.results import BuildResult
from edgeuq.bundle import (
    Bundle,
    BundlePath,
    Manifest,
    check_replaceable,
    open_bundle,
    update_bundle,
)
from edgeuq.errors import EdgeuqError, OptionError, holding_warnings, needs_extra, warn
from edgeuq.runtime.inputs import GivenGroups, GivenRows, ShowStep, with_groups, with_stored_hop
from edgeuq.runtime.loader import LoadOptions
from edgeuq.runtime.policy import LIMITS, asked_among, needs_novelty, rules_for, settled_options
from edgeuq.runtime.promise import expected_deferral, promise_of
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.calibration import CalibrationOptions
from edgeuq.uncertainty.options import MissLimits, WidthLimits
from edgeuq.uncertainty.samplers import Sampling

_REPORT_MARK = b"Drawn by edgeuq"
_OF_THE_SOURCE = (
    *("sample", "add_dropout", "code", "model", "weights", "trust_pickle", "tokenizer"),
    *("preprocess", "labels", "output_kind", "model_output"),
)


def build(
    source: Any,
    output: BundlePath = None,
    *,
    labelled: GivenRows,
    train: GivenRows | None = None,
    groups: GivenGroups = None,
    like: BundlePath = None,
    max_error: float | None = None,
    max_miss: MissLimits | None = None,
    max_novelty: float | None = None,
    max_width: WidthLimits | None = None,
    coverage: float | None = None,
    keep_top: bool | None = None,
    measure: str | None = None,
    top_classes: int | None = None,
    method: str | None = None,
    k: int | None = None,
    seed: int | None = None,
    dropout_rate: float | None = None,
    calibrator: str | None = None,
    sets: str | None = None,
    per_class: bool | None = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
    **exporting: Any,
) -> BuildResult:
    """Write the fastest bundle that is expected to defer at most 5 points more than the original.

    `labelled` holds rows that the model never saw, which test the limits. `train` holds rows like
    its training rows, for shrinking, exits and novelty. `like` repeats an earlier bundle's choices
    and policy, with no search. The options of `calibrate` become the policy, and `exporting` are
    those of `export` that describe the source. It needs the `export` extra.
    """
    asked = asked_among(arguments := locals())
    asked |= {n: arguments[n] for n in CalibrationOptions._fields if arguments[n] is not None}
    asked |= {"method": Sampling(method).method} if method else {}
    on_progress("Loading PyTorch", None)
    with needs_extra("export", "Building a bundle"):
        from edgeuq.building.search import Candidate, Search
        from edgeuq.building.verdict import LimitTests
        from edgeuq.building.workshop import Workshop, recipe_of, work_folder
        from edgeuq.export.pipeline import default_output

    earlier = None if like is None else _with_policy(open_bundle(like))
    asked = (
        asked_among(vars(earlier.policy)) | _of_calibration(earlier) if earlier else {}
    ) | asked
    _check_request(asked, exporting, train)
    target = default_output(source) if output is None else Path(output)
    check_replaceable(target, force)
    reading, groups = with_groups(
        with_stored_hop(reading, earlier.policy if earlier else None), groups
    )
    loading = LoadOptions(device, threads, max_batch_tokens)

    with work_folder(target) as folder:
        exporting |= {"seed": abs(seed or 0)}
        workshop = Workshop(folder, source, exporting, train, labelled, reading, on_progress)
        options = settled_options(workshop.original.manifest, asked)
        workshop.original.manifest.task.check_scoring(options)
        search = Search(workshop, options, asked.get("method"), loading)
        tests = LimitTests(search, asked, labelled, groups, reading)
        if earlier:
            recipe = recipe_of(earlier)
            chosen = Candidate(recipe, options.sampling.method, workshop.bundle(recipe))
            search.adopt(chosen, earlier.fastest_on or device)
        else:
            tests.check_original(search.begin())
            search.try_variants()
        chosen, final = tests.first_that_holds(search.choose(), has_fallback=not earlier)
        notes = [*workshop.notes_on(chosen.recipe), *tests.notes]
        variants = tuple(tests.describe(each, chosen, final) for each in search.candidates)
        fastest = chosen.device if chosen.device == "openvino" else ""
        stored = update_bundle(
            final, {}, partial(replace, fastest_on=fastest), output=target, force=force
        )
    for note in dict.fromkeys(notes):
        warn(note)
    with holding_warnings():
        rules = rules_for(stored, {})
    on_progress("Drawing the report", None)
    page = _report(target, labelled, groups, reading, loading, search.left_out)
    return BuildResult(
        path=target,
        promise=str(promise_of(rules)),
        deferred=expected_deferral(rules),
        variants=variants,
        left_out=tuple(search.left_out),
        report=page,
    )


def _with_policy(bundle: Bundle) -> Manifest:
    if bundle.manifest.policy is None:
        raise OptionError(
            f"{bundle.name} has no policy for {option('--like')} to repeat. Name a bundle that "
            "`edgeuq build` wrote, or that was calibrated with a limit."
        )
    return bundle.manifest


def _of_calibration(manifest: Manifest) -> dict[str, Any]:
    return {name: getattr(manifest.policy, name) for name in CalibrationOptions._fields}


def _check_request(asked: Mapping[str, Any], exporting: Mapping[str, Any], train: Any) -> None:
    if not any(name in asked for name in LIMITS):
        raise OptionError(
            f"Say what the bundle is to promise, such as {option('--max-error', 0.05)}, or "
            f"{option('--coverage', 0.9)} for a model that predicts a number."
        )
    if train is None and needs_novelty(asked):
        raise OptionError(
            f"Novelty is fitted to the model's training rows. Add {option('--train')}."
        )
    for name in exporting.keys() - set(_OF_THE_SOURCE):
        raise OptionError(
            f"`build` takes no `{name}`. Of `export`, it takes {', '.join(_OF_THE_SOURCE)}."
        )


def _report(
    bundle: Path,
    labelled: GivenRows,
    groups: GivenGroups,
    reading: ReadOptions,
    loading: LoadOptions,
    left_out: list[str],
) -> Path | None:
    """Of the policy alone, so that the page gives no second advice."""
    page, policy = bundle.with_suffix(".html"), open_bundle(bundle).manifest.policy
    assert policy is not None
    try:
        if page == bundle or (page.exists() and _REPORT_MARK not in page.read_bytes()):
            raise OptionError(f"{page} is in the way.")
        with holding_warnings():  # the page itself says that these rows were calibrated on
            settings: dict[str, Any] = loading._asdict() | {"early_exit": policy.early_exit}
            results = bench(
                labelled, bundle, groups=groups, method=policy.method, reading=reading, **settings
            )
        report(only_the_policy(results), page)
    except (EdgeuqError, OSError) as error:  # the bundle is there, and matters more
        left_out.append(f"The report: {error}")
        return None
    return page
