"""From labelled rows to stored calibrations, with one pass through the encoder."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from edgeuq.bundle import Bundle, BundlePath, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.calibration.method import CalibratedMethod, MethodFit
from edgeuq.calibration.passes import RepeatedDraws
from edgeuq.calibration.promises import lost_promises
from edgeuq.errors import BundleError, warn
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.engine.running import Engine, Method
from edgeuq.runtime.exit_parts import read_exit_novelty
from edgeuq.runtime.given_rows import GivenRows, ShowStep, read_given, require_truth
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tasks.task import warn_if_near_chance
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.support import MIN_ROWS_TO_TUNE


def calibrate(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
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

    The fits go into the bundle, or into a copy at `output`. Each replaces an earlier one for the
    same sampling options, of which `early_exit` is one.
    """
    opened, options = open_snapshot(bundle), CalibrationOptions(calibrator, sets, per_class)
    opened.manifest.task.check_calibration(options)
    target = check_output(opened, output, force)
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens, early_exit))
    names = [method] if isinstance(method, str) else method or engine.methods
    methods = _methods(engine, names, k if isinstance(k, Sequence) else [k], seed, dropout_rate)
    rows = read_given(data, opened.manifest, reading)
    truth = require_truth(rows, opened.manifest, data)
    if len(truth) < MIN_ROWS_TO_TUNE:
        warn(
            f"{len(truth)} rows are too few to tune a calibrator, so the outputs stay as they "
            f"are. Give at least {MIN_ROWS_TO_TUNE}, and better several hundred."
        )
    _warn_of_heads_fitted_to(rows, opened, methods)
    if early_exit:
        _warn_of_exits_fitted_to(rows, opened)
    novelty = _novelty_new_to(rows, opened, early_exit)
    views = (*(novelty.reads if novelty else ()), *(EXIT, DISSENT) * early_exit)
    drawn = RepeatedDraws(engine, rows, methods, views, on_progress)
    labels, depth = opened.manifest.labels, opened.manifest.full_depth * early_exit
    fits = [
        MethodFit(each.sampling, each.head, truth, labels, options, novelty, depth)
        for each in methods
    ]
    for piece, draws in drawn:
        for fit, its_draws in zip(fits, draws, strict=True):
            fit.gather(piece, its_draws)
    for chosen, fit in zip(methods, fits, strict=True):
        on_progress(f"Calibrating {chosen.sampling.method}", None)
        fit.tune()
    for piece, draws in drawn:
        for fit, its_draws in zip(fits, draws, strict=True):
            fit.judge(piece, its_draws)
    hashes, novelty_file = hashes_of(rows.inputs), fitted_parts.novelty_file(opened, early_exit)
    parts, reports, calibrations = [], [], []
    for chosen, fit in zip(methods, fits, strict=True):
        calibration, report = fit.finish(novelty_file if novelty else "")
        key = fitted_parts.calibration_key(opened, chosen.sampling)
        parts.append(pack_part(fitted_parts.CALIBRATION, key, calibration, hashes))
        file = parts[-1][0].file
        reference = fit.reference_rows.reference(file)
        parts.append(pack_part(fitted_parts.REFERENCE, key, reference, hashes[:0]))
        if chances := fit.chances(file):
            parts.append(pack_part(fitted_parts.CHANCES, key, chances, hashes[:0]))
        reports.append(report)
        calibrations.append(calibration)
    warn_if_near_chance(*next(iter(reports[0].before.items())), labels)
    store_parts(opened, parts, target, force)
    _advise_biases(reports)
    _warn_of_lost_promises(opened, methods, calibrations)
    return reports


def _advise_biases(reports: Sequence[CalibratedMethod]) -> None:
    for report in [each for each in reports if each.nll_with_bias is not None][:1]:
        warn(
            "The model gives some labels too much or too little probability, as after training "
            f"with class weights. {option('--calibrator', 'bias')} would bring the NLL of "
            f"{report.method} from {report.after['NLL']:.3f} to {report.nll_with_bias:.3f}. It "
            "may change predictions, so it is used only if you ask for it."
        )


def _warn_of_lost_promises(
    earlier: Bundle, methods: Sequence[Method], calibrations: Sequence[Calibration]
) -> None:
    names_by_loss: dict[str, list[str]] = {}
    novelty_file = fitted_parts.novelty_file(earlier, methods[0].sampling.early_exit)
    for method, later in zip(methods, calibrations, strict=True):
        with suppress(BundleError):  # a damaged one promised nothing
            if replaced := fitted_parts.read_calibration(earlier, method.sampling):
                lost = "; ".join(lost_promises(replaced, later, earlier.manifest, novelty_file))
                names_by_loss.setdefault(lost, []).append(method.sampling.method)
    for lost, names in names_by_loss.items():
        if lost:
            warn(
                f"For {', '.join(dict.fromkeys(names))}, this calibration is weaker than the one "
                f"that it replaces: {lost}."
            )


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


def _warn_of_heads_fitted_to(rows: Rows, bundle: Bundle, methods: Sequence[Method]) -> None:
    for name in dict.fromkeys(method.sampling.method for method in methods):
        seen = fitted_parts.rows_seen_in_fitting(bundle, rows.inputs, fitted_parts.HEAD, name)
        if seen > fitted_parts.CHANCE_OVERLAP * len(rows):
            warn(
                f"`fit {name}` used {seen:,} of these rows, so no guarantee holds for "
                f"{option('--method', name)}. Calibrate it on new rows."
            )


def _warn_of_exits_fitted_to(rows: Rows, bundle: Bundle) -> None:
    seen = fitted_parts.rows_seen_in_fitting(bundle, rows.inputs, fitted_parts.EXITS)
    if seen > fitted_parts.CHANCE_OVERLAP * len(rows):
        warn(
            f"`fit exits` used {seen:,} of these rows, so no guarantee is exact with "
            f"{option('--early-exit')}. Calibrate on new rows."
        )


def _novelty_new_to(rows: Rows, bundle: Bundle, early_exit: bool) -> Novelty | None:
    """The novelty fit, unless these rows shaped it, and so cannot set thresholds on it."""
    fit = read_exit_novelty(bundle) if early_exit else fitted_parts.read_novelty(bundle)
    kind = fitted_parts.EXIT_NOVELTY if early_exit else fitted_parts.NOVELTY
    seen = fitted_parts.rows_seen_in_fitting(bundle, rows.inputs, kind)
    if fit and fit.ranked_only is not None:
        seen -= int(np.isin(hashes_of(rows.inputs), fit.ranked_only).sum())
    if seen <= fitted_parts.CHANCE_OVERLAP * len(rows):
        return fit
    warn(
        f"`fit novelty` used {seen:,} of these rows, so {option('--max-error')} will not go with "
        f"{option('--max-novelty')}, novelty or hybrid. If the model was trained on them too, no "
        "guarantee holds: calibrate on new rows."
    )
    return None
