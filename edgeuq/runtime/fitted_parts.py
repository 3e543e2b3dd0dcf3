"""Finding the stored fits that apply to a plan."""

import dataclasses
import hashlib
import math
import shlex
from collections.abc import Sequence
from itertools import filterfalse
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, EarlyExit, Manifest, Part
from edgeuq.bundle.parts import ROW_HASHES, damaged, pack_part, read_arrays, read_part
from edgeuq.errors import BundleError, OptionError
from edgeuq.runtime.encoded import hashes_of
from edgeuq.spelling import option
from edgeuq.tables import Inputs
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.events import Smoothing
from edgeuq.uncertainty.exits import ExitNovelty, exit_output
from edgeuq.uncertainty.limits import Chances
from edgeuq.uncertainty.novelty import INPUT, Novelty
from edgeuq.uncertainty.reference import Reference
from edgeuq.uncertainty.samplers import SAMPLERS, Sampling

CALIBRATION = "calibration"
CHANCES = "chances"  # beside a calibration, what a limit on misses needs
REFERENCE = "reference"  # and what a monitor needs
SMOOTHING = "smoothing"  # and how its windows become events, if its rows were recordings
NOVELTY = "novelty"
HEAD = "head"  # the record of a fitted head: which rows it saw
EXITS = "exits"  # likewise for early exit
EXIT_NOVELTY = "exit-novelty"
TRAINING = "training"  # the record of a file that some fit was trained on
CHANCE_OVERLAP = 0.05  # files drawn apart still share a few common rows


def parts_of(bundle: Bundle, kind: str) -> list[Part]:
    return [part for part in bundle.manifest.parts if part.kind == kind]


def calibration_key(bundle: Bundle, sampling: Sampling) -> dict[str, Any]:
    """All that decides a method's draws. A calibration applies only where all of it is the same."""
    method = sampling.method
    head = bundle.manifest.heads[method]
    graphs = [bundle.manifest.files[graph.file].sha256[:16] for graph in head.graphs]
    key: dict[str, Any] = {"weights": bundle.weights_id, "head": graphs, "method": method}
    if SAMPLERS[head.sampler].random:
        key |= {"k": int(sampling.k), "seed": int(sampling.seed)}
    trained_rates = {noise.rate for graph in head.graphs for noise in graph.noise}
    if sampling.dropout_rate is not None and trained_rates != {sampling.dropout_rate}:
        key["dropout_rate"] = float(sampling.dropout_rate)
    if sampling.early_exit and bundle.manifest.early_exit:
        key |= exits_key(bundle.manifest.early_exit)
        if gates := novelty_file(bundle, early_exit=True):  # they decide who answers a row
            key[NOVELTY] = gates
    return key


def exits_key(plan: EarlyExit) -> dict[str, Any]:
    """The files are named by their content, so their names stand for it."""
    files = [graph.file for graph in (*plan.stages, *(each.head for each in plan.exits))]
    return {EXITS: hashlib.sha256(repr((files, plan.threshold)).encode()).hexdigest()[:16]}


def novelty_key(bundle: Bundle, early_exit: bool = False) -> dict[str, Any]:
    plan = bundle.manifest.early_exit
    return exits_key(plan) if early_exit and plan else {"weights": bundle.weights_id}


def sampling_flags(key: dict[str, Any]) -> str:
    """The options that select the calibration with this key."""
    names = [name for name in ("method", "k", "seed", "dropout_rate") if name in key]
    flags = [f"--{name.replace('_', '-')} {key[name]}" for name in names]
    return " ".join([*flags, "--early-exit"] if EXITS in key else flags)


def calibrate_command(bundle: Bundle, sampling: Sampling) -> str:
    flags = sampling_flags(calibration_key(bundle, sampling))
    return f"edgeuq calibrate DATA -b {shlex.quote(str(bundle.folder))} {flags}"


def is_calibrated(bundle: Bundle, sampling: Sampling) -> bool:
    return _calibration_part(bundle, sampling) is not None


def read_calibration(bundle: Bundle, sampling: Sampling) -> Calibration | None:
    if (part := _calibration_part(bundle, sampling)) is None:
        return None
    fit = read_part(bundle, part, Calibration)
    for fault in bundle.manifest.task.calibration_faults(fit, bundle.manifest.labels):
        raise damaged(bundle, part, fault)
    depths = bundle.manifest.full_depth + 1 if sampling.early_exit else 0
    if fit.exit_scales and len(fit.exit_scales.by_exit) != depths:
        raise damaged(bundle, part, "it does not have one scale for each exit")
    return fit


def nearest_calibrated(bundle: Bundle, sampling: Sampling) -> Sampling | None:
    """Of those that differ only in K or the seed, whose samples a calibrator suits as well."""
    keys = [part.fitted_to for part in parts_of(bundle, CALIBRATION) if "k" in part.fitted_to]
    others = (dataclasses.replace(sampling, k=key["k"], seed=key["seed"]) for key in keys)
    alike = [each for each in others if is_calibrated(bundle, each)]
    return min(alike, key=lambda each: abs(math.log(each.k / sampling.k)), default=None)


def read_chances(bundle: Bundle, sampling: Sampling, fit: Calibration) -> Chances | None:
    """Those of this calibration, if it has any."""
    calibration = _calibration_part(bundle, sampling)
    part = calibration and _find(bundle, CHANCES, calibration.fitted_to)
    if calibration is None or part is None:
        return None
    chances = read_part(bundle, part, Chances)
    if chances.calibration_file != calibration.file:
        return None
    if len(chances.labels) != len(fit.mistakes) or chances.of_truth.size != fit.truth.size:
        raise damaged(bundle, part, "its rows are not those of its calibration")
    return chances


def read_smoothing(bundle: Bundle, sampling: Sampling) -> Smoothing | None:
    if not is_calibrated(bundle, sampling):
        sampling = nearest_calibrated(bundle, sampling) or sampling
    part = _find(bundle, SMOOTHING, calibration_key(bundle, sampling))
    return read_part(bundle, part, Smoothing) if part else None


def require_reference(bundle: Bundle, sampling: Sampling) -> tuple[Calibration, Reference]:
    manifest = bundle.manifest
    if sampling.method not in manifest.heads:
        raise OptionError(
            f"{bundle.name} has no method {sampling.method!r}. Choose one of: "
            f"{', '.join(manifest.heads)}."
        )
    if sampling.early_exit and not manifest.early_exit:
        raise OptionError(
            f"{bundle.name} has no exits, which come from `edgeuq fit exits`. Leave out "
            f"{option('--early-exit')}."
        )
    calibration, fit = _calibration_part(bundle, sampling), read_calibration(bundle, sampling)
    if calibration is None or fit is None:
        raise OptionError(
            f"{bundle.name} is not calibrated for these sampling options, so it has no reference "
            f"to compare results with. Calibrate it with: {calibrate_command(bundle, sampling)}"
        )
    part = _find(bundle, REFERENCE, calibration.fitted_to)
    reference = read_part(bundle, part, Reference) if part else None
    if part is None or reference is None or reference.calibration_file != calibration.file:
        raise BundleError(
            f"The calibration of {bundle.name} has no reference to compare results with. "
            f"Calibrate it again with: {calibrate_command(bundle, sampling)}"
        )
    for profile in (reference.calibrated, reference.raw):
        has_answers = len(profile.answers) == manifest.task.count_answers(manifest.labels)
        places = ["", *(f".{at}" for at in range(len(manifest.targets)))]
        known = {name + place for name in manifest.task.marks for place in places}
        if not (has_answers and profile.marks.keys() <= known):
            raise damaged(bundle, part, "it is not of this model's results")
    return fit, reference


def calibration_hashes(bundle: Bundle, sampling: Sampling) -> Array:
    return _hashes(bundle, _calibration_part(bundle, sampling))


def _hashes(bundle: Bundle, *parts: Part | None) -> Array:
    none = np.zeros(0, np.uint64)
    stored = (read_arrays(bundle, part) for part in parts if part and part.file.endswith(".npz"))
    return np.concatenate([none, *(arrays.get(ROW_HASHES, none) for arrays in stored)])


def novelty_part(bundle: Bundle, early_exit: bool = False) -> Part | None:
    return _find(bundle, EXIT_NOVELTY if early_exit else NOVELTY, novelty_key(bundle, early_exit))


def novelty_file(bundle: Bundle, early_exit: bool = False) -> str:
    return part.file if (part := novelty_part(bundle, early_exit)) else ""


def novelty_hashes(bundle: Bundle, early_exit: bool) -> Array:
    return _hashes(bundle, novelty_part(bundle, early_exit))


def novelty_anew(
    bundle: Bundle, fit: Novelty, ranked: Array, early_exit: bool
) -> tuple[Part, bytes]:
    """The stored fit, now that it ranks among the rows with these hashes."""
    kind, key = EXIT_NOVELTY if early_exit else NOVELTY, novelty_key(bundle, early_exit)
    only = np.union1d(ranked, ranked if fit.ranked_only is None else fit.ranked_only)
    hashes = np.append(novelty_hashes(bundle, early_exit), ranked)
    return pack_part(kind, key, dataclasses.replace(fit, ranked_only=only), hashes)


def without_lapsed_gates(manifest: Manifest, new: Sequence[Part]) -> Manifest:
    """A new novelty fit of the exits decides anew who answers a row, which ends a calibration."""
    gates = [part.file for part in new if part.kind == EXIT_NOVELTY]

    def has_lapsed(part: Part) -> bool:
        is_of_exits = EXITS in part.fitted_to and "method" in part.fitted_to
        return is_of_exits and gates not in ([], [part.fitted_to.get(NOVELTY)])

    return dataclasses.replace(manifest, parts=tuple(filterfalse(has_lapsed, manifest.parts)))


def read_novelty(bundle: Bundle, early_exit: bool = False) -> Novelty | None:
    if early_exit:
        return read_exit_novelty(bundle)
    if (part := novelty_part(bundle)) is None:
        return None
    fit = read_part(bundle, part, Novelty)
    if not fit.views.keys() <= {*bundle.manifest.encoders[0].views, INPUT}:
        raise damaged(bundle, part, "it reads a view that the encoder does not offer")
    # Parts are listed in the order of their fitting, so these ranks are of heads since replaced.
    later = bundle.manifest.parts[bundle.manifest.parts.index(part) :]
    refitted = [each.fitted_to.get("method") for each in later if each.kind == HEAD]
    ranks = {name: table for name, table in fit.measure_ranks.items() if name not in refitted}
    return dataclasses.replace(fit, measure_ranks=ranks)


def check_statistics(bundle: Bundle, fit: Novelty, width: int) -> None:
    """`width` is how many the modality gives, which is known only once an engine is open."""
    fits = fit.by_exit.values() if isinstance(fit, ExitNovelty) else [fit]
    part = novelty_part(bundle, isinstance(fit, ExitNovelty))
    if part and any(each.reads.get(INPUT, width) != width for each in fits):
        raise damaged(bundle, part, "its statistics are not those of this model's input")


def rows_seen_in_fitting(bundle: Bundle, inputs: Inputs) -> int:
    """How many of these rows were used for any stored fit."""
    seen = _hashes(bundle, *bundle.manifest.parts)
    return int(np.isin(hashes_of(inputs), seen).sum()) if len(seen) else 0


def training_part(hashes: Array, kind: str) -> tuple[Part, bytes]:
    """It outlives the fit that adds it, since the model still knows those rows."""
    name = hashlib.sha256(np.unique(hashes).tobytes()).hexdigest()[:16]
    return pack_part(TRAINING, {"rows": name, "by": kind}, {}, hashes)


def are_training_rows(bundle: Bundle, hashes: Array, apart_from: str = "") -> Array:
    """`apart_from` is a kind of fit whose rows do not count."""
    parts = (part for part in parts_of(bundle, TRAINING) if part.fitted_to.get("by") != apart_from)
    return np.isin(hashes, _hashes(bundle, *parts))


def _calibration_part(bundle: Bundle, sampling: Sampling) -> Part | None:
    if sampling.method not in bundle.manifest.heads:
        return None
    return _find(bundle, CALIBRATION, calibration_key(bundle, sampling))


def _find(bundle: Bundle, kind: str, key: dict[str, Any]) -> Part | None:
    return next((part for part in parts_of(bundle, kind) if part.fitted_to == key), None)


def views_by_exit(manifest: Manifest) -> dict[str, tuple[str, ...]]:
    """For each value of `exit`. Empty without exits, or if they offer no views."""
    if (plan := manifest.early_exit) is None:
        return {}
    views = {}
    for stage, way_out in zip(plan.stages, plan.exits, strict=False):
        own = tuple(exit_output(way_out.block, part) for part in ("features", "mean"))
        if not set(own).issubset(stage.outputs):
            return {}
        views[str(way_out.block)] = own
    return views | {str(manifest.full_depth): tuple(manifest.encoders[0].views)}


def read_exit_novelty(bundle: Bundle) -> ExitNovelty | None:
    if (part := novelty_part(bundle, early_exit=True)) is None:
        return None
    fit = read_part(bundle, part, ExitNovelty)
    read = {at: tuple(each.views) for at, each in fit.by_exit.items()}
    if read != views_by_exit(bundle.manifest):
        raise damaged(bundle, part, "it reads other views than the exits offer")
    return fit


def refuse_deep_measure(bundle: Bundle, measure: str | None) -> None:
    leave_out = f"leave out {option('--early-exit')}"
    if measure == "energy":
        raise OptionError(
            "The measure energy needs every row to go through the whole encoder. Choose another "
            f"measure, or {leave_out}."
        )
    if measure in ("novelty", "hybrid") and not novelty_part(bundle, early_exit=True):
        remedy = "Add it with `edgeuq fit novelty TRAIN`"
        if not views_by_exit(bundle.manifest):
            remedy = "They offer no features for it, so run `edgeuq fit exits DATA` again"
        raise OptionError(f"The exits of {bundle.name} have no novelty. {remedy}, or {leave_out}.")
