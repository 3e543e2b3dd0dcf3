"""From a file of unlabelled rows to exits that agree with the full model at a stated rate."""

import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from edgeuq.bundle import Bundle, BundlePath, EarlyExit, Manifest, open_snapshot, update_bundle
from edgeuq.bundle.parts import check_output, pack_part
from edgeuq.errors import EdgeuqWarning, OptionError, RowError, needs_extra
from edgeuq.fit.exits.threshold import Rule, choose_rule, logit_scales, rows_needed
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import hashes_of
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.engine.running import Engine
from edgeuq.runtime.given_rows import GivenRows, ShowStep, read_given
from edgeuq.spelling import option
from edgeuq.tables import ReadOptions, Rows
from edgeuq.uncertainty.hold_out import HoldOut
from edgeuq.uncertainty.options import check_share

if TYPE_CHECKING:
    from edgeuq.fit.exits.teaching import Study

_FEWEST_TRAINING_ROWS = 100
_HOLD_OUT = HoldOut("exits", 0.25, most=5000)
_LEAST_SPEED_UP = 1.05  # less is within the error of counting the work


@dataclass(frozen=True, kw_only=True)
class FittedExits:
    """What `fit_exits` did. Its figures are those of the held-out rows."""

    rows: int  # that trained the heads
    held_out_rows: int
    agreement: float  # as asked for
    held_out_agreement: float
    leaving: dict[int, float]  # by blocks run, the share of the rows; the last is the full depth
    speed_up: float  # counted from the work that is skipped and added, not timed


def fit_exits(
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    holdout: GivenRows | None = None,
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
    must be new to the model. The exits go into the bundle, or into a copy at `output`.
    """
    check_share("--agreement", agreement)
    opened = open_snapshot(bundle)
    target = check_output(opened, output, force)
    _check_suitable(opened)
    with needs_extra("export", "Fitting exits"):
        from edgeuq.fit.exits.teaching import study_exits
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens))
    training, held_out = read_rows(engine, data, holdout, agreement, reading)
    study = study_exits(engine, training, held_out, on_progress)
    return store_exits(study, agreement, target, force)


def _check_suitable(bundle: Bundle) -> None:
    manifest = bundle.manifest
    if "members" in manifest.source:
        why = "is an ensemble. Export one member, and fit its exits"
    elif manifest.heads["softmax"].output.kind != "logits":
        why = (
            f"{manifest.task.does}, with no class logits whose lead could decide an exit. "
            f"Try {option('--precision', 'int8')} for speed"
        )
    elif len(manifest.encoders[0].block_outputs) < 2:
        why = (
            "has no repeated blocks, such as transformer layers. Try "
            f"{option('--precision', 'int8')} for speed"
        )
    elif not manifest.encoders[0].stages:
        why = f"samples dropout from its input on. Export it with {option('--sample', 'head')}"
    else:
        return
    raise OptionError(f"{bundle.name} cannot exit early: it {why}.")


def read_rows(
    engine: Engine,
    data: GivenRows,
    holdout: GivenRows | None,
    agreement: float,
    reading: ReadOptions | None,
) -> tuple[Rows, Rows]:
    """The rows that train the heads, and the other rows that set the threshold."""
    rows = read_given(data, engine.bundle.manifest, reading, labelled=False, takes_encoded=False)
    needed = rows_needed(agreement)
    if holdout is None:
        training, held_out = map(rows.take, replace(_HOLD_OUT, fewest=needed).split(len(rows)))
    else:
        held_out = read_given(
            holdout, engine.bundle.manifest, reading, labelled=False, takes_encoded=False
        )
        in_both = np.isin(hashes_of(rows.inputs), hashes_of(held_out.inputs))
        training = rows.take(np.flatnonzero(~in_both))
    if len(training) < _FEWEST_TRAINING_ROWS or len(held_out) < needed:
        raise RowError(
            f"Too few rows: an agreement of {agreement} needs {needed:,} to hold out and "
            f"{_FEWEST_TRAINING_ROWS} others to train on, and there are {len(held_out):,} and "
            f"{len(training):,}. Give more, and better thousands."
        )
    return training, held_out


def store_exits(study: "Study", agreement: float, output: Path | None, force: bool) -> FittedExits:
    rule = choose_rule(study.training_margins, study.held_out, study.costs, agreement)
    if rule is None:
        raise OptionError(
            f"There is no speed-up: the {len(study.held_out.sizes):,} held-out rows show no exit "
            f"that saves work and keeps an agreement of {agreement}, so nothing was stored. "
            "Give more rows, or ask for less agreement."
        )
    heads = zip(study.heads.items(), rule.is_open, strict=True)
    scales = logit_scales(rule, study.held_out.margins, study.full_margins)
    staged = study.trunk.staged(
        dict(head for head, is_open in heads if is_open),
        dict(zip(study.heads, scales, strict=True)),
    )
    plan = EarlyExit(
        stages=staged.stages, exits=staged.exits, threshold=rule.threshold, agreement=agreement
    )
    part, hashes = pack_part(fitted_parts.EXITS, fitted_parts.exits_key(plan), {}, study.row_hashes)

    def change(manifest: Manifest) -> Manifest:
        # A calibration of other exits would never apply again.
        kept = [
            each
            for each in manifest.parts
            if each.kind != fitted_parts.EXITS
            and each.fitted_to.get(fitted_parts.EXITS) in (None, part.fitted_to[fitted_parts.EXITS])
        ]
        return replace(manifest, early_exit=plan, parts=(*kept, part))

    files = staged.files | {part.file: hashes}
    update_bundle(study.bundle, files, change, output=output, force=force)
    fitted = _describe(study, rule, agreement)
    if fitted.speed_up < _LEAST_SPEED_UP:
        warnings.warn(
            "Expect no speed-up: the exits cost about as much as they save, or more. Score "
            f"{study.bundle.name} without {option('--early-exit')}, or fit with more rows or less "
            "agreement.",
            EdgeuqWarning,
            stacklevel=3,
        )
    return fitted


def _describe(study: "Study", rule: Rule, agreement: float) -> FittedExits:
    taken = rule.taken(study.held_out.margins)
    blocks = [cut.block for cut in study.heads]
    blocks.append(len(study.bundle.manifest.encoders[0].block_outputs))
    return FittedExits(
        rows=study.training_margins.shape[1],
        held_out_rows=len(taken),
        agreement=agreement,
        held_out_agreement=1 - study.held_out.disagreements(rule) / len(taken),
        leaving={
            blocks[at]: float(np.mean(taken == at))
            for at in np.flatnonzero([*rule.is_open, True]).tolist()
        },
        speed_up=study.held_out.speed_up(rule, study.costs),
    )
