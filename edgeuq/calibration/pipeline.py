"""From labelled rows to stored calibrations, with one pass through the encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, Part, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.calibration.method import MIN_ROWS_TO_TUNE, CalibratedMethod, MethodFit
from edgeuq.calibration.passes import RepeatedDraws
from edgeuq.calibration.replacement import refuse_slip, replaced_by, warn_of_lost_promises
from edgeuq.errors import RowError, warn
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.fitted_parts import read_exit_novelty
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
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.groups import are_common_inputs, copies_among, numbered
from edgeuq.uncertainty.novelty import MIN_ROWS, Novelty
from edgeuq.uncertainty.samplers import Sampling


def calibrate(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    groups: GivenGroups = None,
    method: str | Sequence[str] = (),
    k: int | Sequence[int] = 20,
    seed: int = 0,
    dropout_rate: float | None = None,
    early_exit: bool = False,
    calibrator: str = "auto",
    sets: str = "lac",
    per_class: bool = False,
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
    """
    opened, options = open_snapshot(bundle), CalibrationOptions(calibrator, sets, per_class)
    opened.manifest.task.check_calibration(options)
    target = check_output(opened, output, force)
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens, early_exit))
    names = [method] if isinstance(method, str) else method or engine.methods
    methods = _methods(engine, names, k if isinstance(k, Sequence) else [k], seed, dropout_rate)
    rows, hashes, is_common = _read(data, groups, opened, reading)
    assert rows.truth is not None and rows.unknown is not None
    novelty = read_exit_novelty(opened) if early_exit else fitted_parts.read_novelty(opened)
    if novelty and not is_common:
        _refuse_rows_that_shaped(novelty, hashes, opened, early_exit)
    views = (*(novelty.reads if novelty else ()), *(EXIT, DISSENT) * early_exit)
    drawn = RepeatedDraws(engine, rows, methods, views, on_progress)
    labels, depth = opened.manifest.labels, opened.manifest.full_depth * early_exit
    known = {"groups": rows.groups, "copies": copies_among(hashes, rows.truth)}
    known["unknown"] = rows.unknown != ""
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
        new[sampling] = replace(calibration, common_inputs=is_common)
        key = fitted_parts.calibration_key(opened, sampling)
        key |= {fitted_parts.NOVELTY: novelty_file} if novelty_file and early_exit else {}
        parts += _packed(key, new[sampling], fit, hashes)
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
    lapse = partial(fitted_parts.without_lapsed_gates, new=[part for part, _ in parts])
    store_parts(opened, parts, target, force, columns=rows.columns, first=lapse)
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
        warn(f"Left out {seen}, which a fit or a shrinking had as training rows.")
    rows = rows.take(new)
    return (
        replace(rows, groups=None if rows.groups is None else numbered(rows.groups)),
        hashes[new],
        False,
    )


def _packed(
    key: dict[str, Any], calibration: Calibration, fit: MethodFit, hashes: Array
) -> Iterator[tuple[Part, bytes]]:
    yield (own := pack_part(fitted_parts.CALIBRATION, key, calibration, hashes))
    reference = fit.reference_rows.reference(own[0].file)
    yield pack_part(fitted_parts.REFERENCE, key, reference, hashes[:0])
    if chances := fit.chances(own[0].file):
        yield pack_part(fitted_parts.CHANCES, key, chances, hashes[:0])


def _methods(
    engine: Engine, names: Sequence[str], ks: Sequence[int], seed: int, dropout_rate: float | None
) -> tuple[Method, ...]:
    """One for each distinct way of sampling. A dropout rate goes to the methods that take one."""
    heads = engine.bundle.manifest.heads
    with_dropout = [name for name in names if name in heads and heads[name].sampler == "dropout"]
    distinct = {}
    for name in names:
        rate = dropout_rate if name in with_dropout or not with_dropout else None
        for k in ks:
            method = engine.method(Sampling(name, k, seed, rate))
            distinct[repr(fitted_parts.calibration_key(engine.bundle, method.sampling))] = method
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
