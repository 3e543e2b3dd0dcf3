"""From labelled rows to stored calibrations, with one pass through the encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, Manifest, Part, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.calibration.method import MIN_ROWS_TO_TUNE, CalibratedMethod, MethodFit
from edgeuq.calibration.passes import RepeatedDraws
from edgeuq.calibration.replacement import refuse_slip, replaced_by, warn_of_lost_promises
from edgeuq.calibration.request import Request, make_request
from edgeuq.errors import RowError, warn
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    ShowStep,
    file_of,
    no_labels,
    read_given,
    with_groups,
    with_truth,
)
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tasks.task import warn_if_near_chance
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.evidence import RISK
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.groups import are_common_inputs, copies_among, numbered
from edgeuq.uncertainty.novelty import MIN_ROWS, Novelty
from edgeuq.uncertainty.options import MissLimits, WidthLimits
from edgeuq.uncertainty.samplers import Sampling


def calibrate(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    groups: GivenGroups = None,
    method: str | Sequence[str] = (),
    k: int | Sequence[int] | None = None,
    seed: int | None = None,
    dropout_rate: float | None = None,
    early_exit: bool | None = None,
    calibrator: str | None = None,
    sets: str | None = None,
    per_class: bool | None = None,
    measure: str | None = None,
    coverage: float | None = None,
    keep_top: bool | None = None,
    max_error: float | None = None,
    max_miss: MissLimits | None = None,
    max_novelty: float | None = None,
    max_width: WidthLimits | None = None,
    top_classes: int | None = None,
    policy: bool = True,
    output: BundlePath = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> list[CalibratedMethod]:
    """Calibrate the methods named, or all, on labelled rows that the model was not trained on.

    `groups` says which rows come from one recording, patient or machine. The fits go into the
    bundle, or into a copy at `output`. Each replaces an earlier one for the same sampling options,
    of which `early_exit` is one.

    With a limit or a `coverage`, the options of `Predictor.score` become the bundle's policy, for
    one method. Any that is left out comes from an earlier policy, which `policy=False` drops.
    Nothing is stored if the rows do not support the policy.
    """
    opened = open_snapshot(bundle)
    request = make_request(opened.manifest, locals())
    loading = LoadOptions(device, threads, max_batch_tokens)
    return carry_out(request, data, opened, groups, output, force, reading, loading, on_progress)


def carry_out(
    request: Request,
    data: GivenRows,
    opened: Bundle,
    groups: GivenGroups,
    output: BundlePath,
    force: bool,
    reading: ReadOptions | None,
    loading: LoadOptions,
    on_progress: ShowStep,
    risk: float = RISK,
) -> list[CalibratedMethod]:
    options, early_exit = request.options, request.sampling.early_exit
    target = check_output(opened, output, force)
    engine = open_engine(opened, loading._replace(early_exit=early_exit))
    methods = _methods(engine, request)
    rows, hashes, is_common = _read(data, groups, opened, reading)
    assert rows.truth is not None and rows.unknown is not None
    novelty = fitted_parts.read_novelty(opened, early_exit)
    if novelty and not is_common:
        _refuse_rows_that_shaped(novelty, hashes, opened, early_exit)
    views = (*(novelty.reads if novelty else ()), *(EXIT, DISSENT) * early_exit)
    drawn = RepeatedDraws(engine, rows, methods, views, on_progress)
    labels, depth = opened.manifest.labels, opened.manifest.full_depth * early_exit
    known = {"groups": rows.groups, "copies": copies_among(hashes, rows.truth)}
    known |= {"unknown": rows.unknown != "", "moments": rows.moments}
    fits = {
        replace(each.sampling, early_exit=early_exit): MethodFit(
            each.sampling, each.head, rows.truth, labels, options, depth, **known
        )
        for each in methods
    }
    distances, cut_rows = [], 0
    for piece, draws in drawn:
        for fit, its_draws in zip(fits.values(), draws, strict=True):
            fit.gather(piece, its_draws)
        if novelty and novelty.ranked_among != "holdout":
            distances.append(novelty.distance(draws[0].views))
        cut_rows += len(draws[0].cut)
    for sampling, fit in fits.items():
        on_progress(f"Calibrating {sampling.method}", None)
        fit.tune()

    parts, novelty_file = [], fitted_parts.novelty_file(opened, early_exit)
    if novelty and distances and len(rows) >= MIN_ROWS:
        ranked = novelty.ranked(np.concatenate(distances), rows.groups, cut_rows)
        if novelty.ranked_among == "training" or ranked.held_out_rows > novelty.held_out_rows:
            novelty = replace(ranked, ranked_among="calibration")
            parts.append(fitted_parts.novelty_anew(opened, novelty, hashes, early_exit))
            novelty_file = parts[0][0].file
    for piece, draws in drawn:
        for fit, its_draws in zip(fits.values(), draws, strict=True):
            fit.judge(piece, its_draws, novelty)

    new, reports = {}, []
    for sampling, fit in fits.items():
        calibration, report = fit.finish(novelty_file)
        new[sampling] = replace(calibration, common_inputs=is_common, risk=risk)
        key = fitted_parts.calibration_key(opened, sampling)
        key |= {fitted_parts.NOVELTY: novelty_file} if novelty_file and early_exit else {}
        parts += _packed(key, new[sampling], fit, hashes)
        if report.smoothing:
            parts.append(pack_part(fitted_parts.SMOOTHING, key, report.smoothing, hashes[:0]))
        reports.append(report)
    earlier = replaced_by(opened, new)
    if not (force or target):
        refuse_slip(opened, earlier, new)
    if not reports[0].tuning_rows:
        warn(
            f"{len(rows)} rows are too few to tune a calibrator, so the outputs stay as they "
            f"are. Give at least {MIN_ROWS_TO_TUNE}, and better several hundred."
        )
    if not opened.manifest.targets:
        warn_if_near_chance(*next(iter(reports[0].before.items())), labels)

    def change(manifest: Manifest) -> Manifest:
        manifest = fitted_parts.without_lapsed_gates(manifest, [part for part, _ in parts])
        return replace(manifest, policy=request.policy) if request.sets_policy else manifest

    store_parts(opened, parts, target, force, request.check, columns=rows.columns, first=change)
    warn_of_lost_promises(opened, earlier, new)
    return reports


def _read(
    data: GivenRows, groups: GivenGroups, bundle: Bundle, reading: ReadOptions | None
) -> tuple[Rows, Array, bool]:
    """The rows that are new to the model, their hashes, and whether any file would hold them."""
    reading, groups = with_groups(reading, groups)
    rows = with_truth(read_given(data, bundle.manifest, reading, groups=groups), bundle.manifest)
    if rows.truth is None:
        raise no_labels(data, bundle.manifest.targets)
    hashes = hashes_of(rows.inputs)
    if are_common_inputs(hashes, rows.truth):
        return rows, hashes, True
    new = np.flatnonzero(~fitted_parts.are_training_rows(bundle, hashes))
    if len(new) == len(rows):
        return rows, hashes, False
    seen = f"{len(rows) - len(new):,} of the {len(rows):,} rows" + (
        f" in {data}" if file_of(data) else ""
    )
    if len(new) < min(len(rows) / 2, MIN_ROWS_TO_TUNE):
        raise RowError(
            f"A fit or a shrinking had {seen} as training rows. A model finds those too easy, so "
            "they can promise nothing. Calibrate on rows that it never saw, such as a fit's "
            f"{option('--holdout')}."
        )
    if len(new) < (1 - fitted_parts.CHANCE_OVERLAP) * len(rows):
        warn(f"Left out {seen}, which a build, a fit or a shrinking had as training rows.")
    rows = rows.take(new)
    return (
        replace(rows, groups=None if rows.groups is None else numbered(rows.groups)),
        hashes[new],
        False,
    )


def _packed(
    key: dict[str, Any], calibration: Calibration, fit: MethodFit, hashes: Array
) -> Iterator[tuple[Part, bytes]]:
    own, content = pack_part(fitted_parts.CALIBRATION, key, calibration, hashes)
    yield replace(own, made=datetime.now(timezone.utc).date().isoformat()), content
    reference = fit.reference(own.file)
    yield pack_part(fitted_parts.REFERENCE, key, reference, hashes[:0])
    if chances := fit.chances(own.file):
        yield pack_part(fitted_parts.CHANCES, key, chances, hashes[:0])


def _methods(engine: Engine, request: Request) -> tuple[Method, ...]:
    """One for each distinct way of sampling. A dropout rate goes to the methods that take one."""
    heads, sampling = engine.bundle.manifest.heads, request.sampling
    names = request.methods or engine.methods
    with_dropout = [name for name in names if name in heads and heads[name].sampler == "dropout"]
    distinct = {}
    for name in names:
        rate = sampling.dropout_rate if name in with_dropout or not with_dropout else None
        for k in request.ks:
            method = engine.method(Sampling(name, k, sampling.seed, rate))
            distinct[repr(fitted_parts.calibration_key(engine.bundle, method.sampling))] = method
    if request.policy and request.sets_policy:
        engine.method(sampling)  # which refuses what the policy's method cannot take
    return tuple(distinct.values())


def _refuse_rows_that_shaped(fit: Novelty, hashes: Array, bundle: Bundle, early_exit: bool) -> None:
    seen = np.isin(hashes, fitted_parts.novelty_hashes(bundle, early_exit))
    seen &= ~np.isin(hashes, hashes[:0] if fit.ranked_only is None else fit.ranked_only)
    if seen.mean() > fitted_parts.CHANCE_OVERLAP:
        raise RowError(
            f"`fit novelty` used {seen.sum():,} of these rows, and the bundle does not say that it "
            "only held them out. Calibrate on other rows, or first run: edgeuq fit novelty TRAIN "
            "--holdout DATA"
        )
