"""From labelled rows to stored calibrations, with one pass through the encoder."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, Manifest, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.calibration.method import CalibratedMethod, MethodFit
from edgeuq.calibration.passes import RepeatedDraws
from edgeuq.errors import BundleError, warn
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine, Method
from edgeuq.runtime.fitted_parts import read_exit_novelty
from edgeuq.runtime.inputs import GivenRows, ShowStep, read_given, require_truth
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.tables.table import show_some
from edgeuq.tasks.task import warn_if_near_chance
from edgeuq.uncertainty.calibration import Calibration, CalibrationOptions
from edgeuq.uncertainty.evidence import MIN_ROWS_TO_TUNE, highest_quantile, least_rate
from edgeuq.uncertainty.exits import DISSENT, EXIT
from edgeuq.uncertainty.limits import ErrorTests
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.samplers import Sampling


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


def lost_promises(
    earlier: Calibration, later: Calibration, manifest: Manifest, novelty_file: str
) -> Iterator[str]:
    """As clauses. `novelty_file` is the bundle's present fit."""
    if earlier.per_class and not later.per_class:
        yield f"coverage no longer holds for each class, without {option('--per-class')}"
    if earlier.sets == "aps" != later.sets:
        yield f"a set can now be empty, without {option('--sets', 'aps')}"
    if earlier.biased and not later.biased:
        yield f"the biases are gone, without {option('--calibrator', 'bias')}"
    counts = [_label_counts(fit, len(manifest.labels)) for fit in (earlier, later)]
    rows = [np.count_nonzero((_listed(fit) >= 0).any(axis=1)) for fit in (earlier, later)]
    per_class = earlier.per_class and later.per_class
    before, now = (highest_quantile(int(n)) for n in (map(min, counts) if per_class else rows))
    if now < before:
        scope = " for every class" if per_class else ""
        yield f"{option('--coverage')} now reaches {now}{scope}, where it reached {before}"
    if not manifest.task.why_not_defer:
        yield from _of_errors(earlier, later, novelty_file)
        yield from _of_misses(counts[0], counts[1], manifest.labels)


def _of_errors(earlier: Calibration, later: Calibration, novelty_file: str) -> Iterator[str]:
    if novelty_file and earlier.novelty_file == novelty_file != later.novelty_file:
        yield (
            f"{option('--max-error')} no longer goes with {option('--max-novelty')}, novelty or "
            "hybrid"
        )
    for measure in [name for name in later.measures if name in earlier.measures][:1]:  # the default
        before, now = (ErrorTests(*fit.ranked(measure)).least_error() for fit in (earlier, later))
        if (now or 1) > (before or 1):
            yield f"{option('--max-error')} {_fall(before, now)}"


def _of_misses(earlier: Array, later: Array, labels: tuple[str, ...]) -> Iterator[str]:
    limits = {
        label: (least_rate(int(before)), least_rate(int(now)))
        for label, before, now in zip(labels, earlier, later, strict=True)
    }
    ratios = {label: (now or 1) / (before or 1) for label, (before, now) in limits.items()}
    weaker = sorted((label for label in labels if ratios[label] > 1), key=lambda x: -ratios[x])
    if weaker:
        others = f", and is weaker for {show_some(weaker[1:], 3)} too" if weaker[1:] else ""
        yield f"{option('--max-miss')} for {weaker[0]} {_fall(*limits[weaker[0]])}{others}"


def _fall(before: float | None, now: float | None) -> str:
    reach = "is now refused" if now is None else f"now goes down to {now}"
    return f"{reach}, where it went down to {before}"


def _listed(fit: Calibration) -> Array:
    return fit.truth if fit.truth.ndim > 1 else fit.truth[:, None]


def _label_counts(fit: Calibration, labels: int) -> Array:
    return np.bincount(fit.truth[fit.truth >= 0], minlength=labels)
