"""From a file of unlabelled rows to exits that agree with the full model at a stated rate."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, EarlyExit, Manifest, Part, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.bundle.writer import draft
from edgeuq.errors import OptionError, RowError, holding_warnings, needs_extra, warn
from edgeuq.fit.exits.novelty import exit_novelty_part
from edgeuq.fit.exits.thresholds import (
    Costs,
    Rule,
    Trade,
    choose_rule,
    rows_needed,
    strict_to_loose,
    with_uncertainty,
)
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.inputs import (
    GivenGroups,
    GivenRows,
    ShowStep,
    file_of,
    read_given,
    read_truth,
    with_groups,
)
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.policy import check_policy_is_kept
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.distributions import sigmoid
from edgeuq.uncertainty.exits import DISSENT, EXIT, dissent
from edgeuq.uncertainty.groups import HoldOut, copies_among
from edgeuq.uncertainty.options import check_share
from edgeuq.uncertainty.summary import Draws

if TYPE_CHECKING:
    from edgeuq.fit.exits.study import Study


_FEWEST_TRAINING_ROWS = 100
_HOLD_OUT = HoldOut("exits", 0.25, most=5000)
_LEAST_SPEED_UP = 1.05  # less is within the error of the timing
_SHOWN_AGREEMENTS = (0.998, 0.995, 0.99, 0.98, 0.95)
# Under this many multiply-adds a row, the calls outweigh the model, and no exit would ever open.
# It gets those that would pay at a small toll, with an expected speed-up that is still the timed.
_TINY_WORK, _PLANNED_TOLL = 2e7, 0.03

DISSENT_WEIGHT = 0.35
_SOFT_LEAD = 2.5  # what the full model's median lead is softened to
_FEWEST_ROWS, _HALVINGS = 20, 40

FitNovelty = Callable[[Bundle], tuple[Part, bytes]]


@dataclass(frozen=True, kw_only=True)
class FittedExits:
    """What `fit_exits` did. Its figures are those of the held-out rows."""

    rows: int  # that trained the heads, or laid out the thresholds
    held_out_rows: int
    agreement: float  # as asked for
    held_out_agreement: float
    leaving: dict[int, float]  # by blocks run, the share of the rows; the last is the full depth
    speed_up: float  # of one row on average, from the times of the stages on this machine
    altered_rows: int = 0  # made from the rows, to train on too
    dropped: tuple[int, ...] = ()  # the exits that do not pay for themselves; 0 is the student
    trades: tuple[Trade, ...] = ()  # the full model, and then each agreement that can be shown


def fit_exits(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    holdout: GivenRows | None = None,
    groups: GivenGroups = None,
    agreement: float = 0.98,
    output: BundlePath = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> FittedExits:
    """Add exits, at which `agreement` of the answers are the full model's, with 90% confidence.

    No labels are needed. The rows of `holdout`, else a part of `data`, set the threshold, and
    must be new to the model; any labels of theirs serve only to report `trades`. The exits go
    into the bundle, or into a copy at `output`.
    """
    check_share("--agreement", agreement)
    opened = open_snapshot(bundle)
    target = check_output(opened, output, force)
    _check_suitable(opened)
    with needs_extra("export", "Fitting exits"):
        from edgeuq.fit.exits.study import study_exits
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens))
    training, held_out = read_rows(engine, data, holdout, agreement, reading, groups)
    study = study_exits(engine, training, held_out, on_progress)
    taught = hashes_of(training.inputs)
    novelty = None
    if fitted_parts.novelty_part(opened):
        is_new = holdout is not None
        novelty = partial(exit_novelty_part, engine, training, held_out, is_new, on_progress)
    truth = held_out.truth
    return store_exits(study, truth, agreement, target, force, taught, training.columns, novelty)


def why_no_exits(manifest: Manifest) -> tuple[str, str] | None:
    """What the model does that rules them out, and the remedy."""
    has_words = any(item.role == "ids" for item in manifest.inputs)  # for a student
    try_int8 = f"Try {option('--precision', 'int8')} for speed"
    if "members" in manifest.source:
        return "is an ensemble", "Export one member, and fit its exits"
    if manifest.heads["softmax"].output.kind != "logits":
        return (
            f"{manifest.task.does}, with no class logits whose lead could decide an exit",
            try_int8,
        )
    if manifest.table:
        return "takes categories or gaps, which its exits could not be trained on", "Score it whole"
    if len(manifest.encoders[0].block_outputs) < 2 and not has_words:
        return "has no repeated blocks, such as transformer layers", try_int8
    if not manifest.encoders[0].stages:
        return "samples dropout from its input on", f"Export it with {option('--sample', 'head')}"
    return None


def _check_suitable(bundle: Bundle) -> None:
    if why := why_no_exits(bundle.manifest):
        raise OptionError(f"{bundle.name} cannot exit early: it {why[0]}. {why[1]}.")


def read_rows(
    engine: Engine,
    data: GivenRows,
    holdout: GivenRows | None,
    agreement: float,
    reading: ReadOptions | None,
    groups: GivenGroups = None,
) -> tuple[Rows, Rows]:
    """The rows that train the heads, and the other rows that set the threshold."""
    manifest = engine.bundle.manifest
    reading, groups = with_groups(reading, groups)
    rows = _read(data, manifest, reading, groups)
    needed = rows_needed(agreement)
    if holdout is None:
        together = copies_among(hashes_of(rows.inputs)) if rows.groups is None else rows.groups
        stay, held = replace(_HOLD_OUT, fewest=needed).split(len(rows), together)
        training, held_out = rows.take(stay), rows.take(np.sort(held))  # in which neighbours show
    else:
        held_out = _read(
            holdout, manifest.with_columns(rows.columns), reading, reading.group_column
        )
        in_both = np.isin(hashes_of(rows.inputs), hashes_of(held_out.inputs))
        training = rows.take(np.flatnonzero(~in_both))
    hashes = hashes_of(held_out.inputs)  # what earlier exits learnt goes with them
    seen = fitted_parts.are_training_rows(engine.bundle, hashes, apart_from=fitted_parts.EXITS)
    if seen.any() and len(held_out := held_out.take(np.flatnonzero(~seen))) < needed:
        raise RowError(
            f"An agreement of {agreement} needs {needed:,} held-out rows that the model never saw, "
            f"and `edgeuq fit` had {seen.sum():,} of these {len(seen):,} as training rows. Give "
            f"others as {option('--holdout')}."
        )
    if len(training) < _FEWEST_TRAINING_ROWS or len(held_out) < needed:
        raise RowError(
            f"Too few rows: an agreement of {agreement} needs {needed:,} to hold out and "
            f"{_FEWEST_TRAINING_ROWS} others to train on, and there are {len(held_out):,} and "
            f"{len(training):,}. Give more, and better thousands."
        )
    if held_out.groups is not None and (count := len(np.unique(held_out.groups))) < needed:
        raise RowError(
            f"Too few groups: an agreement of {agreement} needs {needed:,} to hold out, and there "
            f"are {count:,}. Give more, or ask for less agreement."
        )
    return training, held_out


def _read(given: GivenRows, manifest: Manifest, reading: ReadOptions, groups: GivenGroups) -> Rows:
    """With their truth, if every row has one of the model's labels. The fit itself needs none."""
    rows = read_given(given, manifest, reading, labelled=False, takes_encoded=False, groups=groups)
    if (path := file_of(given)) is None or path.is_file() or path.is_dir():  # a pipe is read once
        with suppress(RowError), holding_warnings():
            labelled = read_given(given, manifest, reading)
            if len(labelled) == len(rows):
                return replace(rows, truth=read_truth(labelled, manifest))
    return rows


def store_exits(
    study: "Study",
    truth: Array | None,
    agreement: float,
    output: Path | None,
    force: bool,
    taught: Array | None = None,
    columns: tuple[str, ...] = (),
    novelty: FitNovelty | None = None,
) -> FittedExits:
    """`truth` is that of the held-out rows, and `taught` has the training rows' hashes."""
    rules = _choose_rules(study, sorted({agreement, *_SHOWN_AGREEMENTS}, reverse=True))
    if (rule := rules.get(agreement)) is None:
        least = max((each for each in rules if each < agreement), default=None)
        less = f"{option('--agreement', least)}, which they show" if least else "less agreement"
        raise OptionError(
            f"There is no speed-up: the {len(study.held_out.sizes):,} held-out rows show no exit "
            f"that saves time and keeps an agreement of {agreement}, so nothing was stored. "
            f"Give more rows, or ask for {less}."
        )
    taken = rule.taken(study.held_out.margins)
    trades = {each: _trade(study, rules[each], each, truth) for each in rules}
    fitted = FittedExits(
        rows=study.rows,
        held_out_rows=len(taken),
        agreement=agreement,
        held_out_agreement=trades[agreement].held_out_agreement,
        leaving={
            int(study.depths[at]): float(np.mean(taken == at))
            for at in np.flatnonzero([*rule.is_open, True])
        },
        speed_up=trades[agreement].speed_up,
        altered_rows=study.altered_rows,
        dropped=tuple(study.depths[:-1][~rule.is_open].tolist()),
        trades=(_full_model(study, truth), *trades.values()),
    )
    _store(study, rule, agreement, output, force, taught, columns, novelty)
    if fitted.speed_up < _LEAST_SPEED_UP:
        warn(
            "Expect no speed-up: the exits cost about as much as they save, or more. Score "
            f"{study.bundle.name} without {option('--early-exit')}, or fit with more rows or less "
            "agreement."
        )
    return fitted


def _choose_rules(study: "Study", agreements: Sequence[float]) -> dict[float, Rule]:
    costs, trunk = study.costs, study.trunk
    if trunk.full_work / trunk.shapes.probes[0].rows < _TINY_WORK:
        depths = np.array([cut.depth * trunk.share for cut in study.heads])
        costs = Costs(depths, np.full(len(depths), _PLANNED_TOLL))
    rules = list(strict_to_loose(study.tuning_margins, costs))
    chosen = {each: choose_rule(rules, study.held_out, costs, each) for each in agreements}
    return {each: rule for each, rule in chosen.items() if rule}


def _trade(study: "Study", rule: Rule, agreement: float, truth: Array | None) -> Trade:
    early, full = study.held_out.times(rule, study.costs)
    trade = Trade(
        agreement=agreement,
        held_out_agreement=1 - study.held_out.disagreements(rule).total_events / len(full),
        speed_up=study.held_out.speed_up(rule, study.costs),
        p95_ratio=float(np.percentile(early, 95) / np.percentile(full, 95)),
    )
    return with_uncertainty(trade, study.bundle.manifest, held_out_draws(study, rule), truth)


def _full_model(study: "Study", truth: Array | None) -> Trade:
    draws = Draws(study.full_logits[:, None], study.full_logits)
    return with_uncertainty(Trade(agreement=None), study.bundle.manifest, draws, truth)


def _store(
    study: "Study",
    rule: Rule,
    agreement: float,
    output: Path | None,
    force: bool,
    taught: Array | None,
    columns: tuple[str, ...],
    novelty: FitNovelty | None,
) -> None:
    scales = logit_scales(rule.taken(study.held_out.margins), study.exit_logits, study.full_logits)
    heads = zip(study.heads.items(), rule.is_open, strict=True)
    staged = study.trunk.staged(
        dict(head for head, is_open in heads if is_open),
        dict(zip(study.heads, scales.tolist(), strict=True)),
    )
    plan = EarlyExit(
        stages=staged.stages, exits=staged.exits, threshold=rule.threshold, agreement=agreement
    )
    plan = replace(plan, dissent_weight=DISSENT_WEIGHT) if plan.student else plan
    key = fitted_parts.exits_key(plan)
    records = [] if taught is None else [fitted_parts.training_part(taught, fitted_parts.EXITS)]
    records.append(pack_part(fitted_parts.EXITS, key, {}, study.row_hashes))

    def change(manifest: Manifest) -> Manifest:
        # What was fitted to other exits would never apply again.
        kept = [
            each
            for each in manifest.parts
            if each.kind != fitted_parts.EXITS
            and each.fitted_to.get(fitted_parts.EXITS) in (None, key[fitted_parts.EXITS])
        ]
        changed = replace(manifest, early_exit=plan, parts=tuple(kept))
        return fitted_parts.without_lapsed_gates(changed, [part for part, _ in records])

    if novelty is not None:  # it needs the exits to run, and is stored in the same swap
        records.append(novelty(draft(study.bundle, staged.files, change)))
    store_parts(
        study.bundle,
        records,
        output,
        force,
        check_policy_is_kept,
        columns=columns,
        files=staged.files,
        first=change,
    )


def logit_scales(taken: Array, exit_logits: Array, full_logits: Array) -> Array:
    """For each exit, the factor that makes it as sure as the full model is of the rows that leave.

    Both are compared as softened probabilities of the exit's answer. Unsoftened, the few rows
    that the full model answers otherwise would decide alone; by their median, not at all.
    """
    temperature = max(np.median(_lead(full_logits, full_logits.argmax(axis=1))) / _SOFT_LEAD, 1e-6)
    scales = []
    for at, logits in enumerate(exit_logits):
        answers = logits.argmax(axis=1)
        own, target = _lead(logits, answers), sigmoid(_lead(full_logits, answers) / temperature)
        rows = np.flatnonzero(taken == at)
        if len(rows) < _FEWEST_ROWS:
            rows = own.argsort()[-_FEWEST_ROWS:]
        low, high = 0.01, 100.0
        for _ in range(_HALVINGS):  # toward where the cross-entropy has no slope
            slope = np.sqrt(low * high)
            is_too_sure = own[rows] @ (sigmoid(slope * own[rows]) - target[rows]) > 0
            low, high = (low, slope) if is_too_sure else (slope, high)
        scales.append(low * temperature)
    return np.array(scales)


def _lead(logits: Array, classes: Array) -> Array:
    """How far each row's class lies above the best of the others."""
    is_own = classes[:, None] == np.arange(logits.shape[1])
    leads: Array = logits[is_own].astype(np.float64) - np.where(is_own, -np.inf, logits).max(axis=1)
    return leads


def held_out_draws(study: "Study", rule: Rule) -> Draws:
    """What `softmax` would draw for the held-out rows, were this rule stored."""
    taken = rule.taken(study.held_out.margins)
    scales = logit_scales(taken, study.exit_logits, study.full_logits)
    logits, dissents = study.full_logits.copy(), np.zeros(len(taken))
    for at, scale in enumerate(scales):
        logits[taken == at] = scale * study.exit_logits[at, taken == at]
    if study.depths[0] == 0 and rule.is_open[0]:
        dissents = dissent(study.exit_logits[0], logits) * (taken > 0)
        logits *= np.exp(-DISSENT_WEIGHT * dissents)[:, None]
    return Draws(logits[:, None], logits, {EXIT: study.depths[taken], DISSENT: dissents})
