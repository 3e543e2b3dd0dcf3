"""From labelled rows to a new method in the bundle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, BundlePath, Head, Manifest, open_snapshot
from edgeuq.bundle.parts import check_output, pack_part, store_parts
from edgeuq.errors import EdgeuqError, needs_extra, warn
from edgeuq.fit.heads.examples import read_examples
from edgeuq.fit.heads.recipe import make_recipe
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.inputs import GivenGroups, GivenRows, ShowStep
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.policy import check_policy_is_kept
from edgeuq.tables import ReadOptions
from edgeuq.tasks import TASK_OF_KIND
from edgeuq.uncertainty.summary import Draws, Output


@dataclass(frozen=True, kw_only=True)
class FittedHead:
    """What `fit_head` did."""

    method: str
    measures: tuple[str, ...]  # the measures of uncertainty that the new method offers
    rows: int  # how many rows trained the head
    held_out_rows: int  # how many others decided when to stop
    metric: str  # accuracy or RMSE, on the held-out rows
    of_model: float  # that metric for the model's own predictions
    of_head: float  # that metric for the new head's predictions
    size: int  # the head's size in bytes


def fit_head(
    method: str,
    data: GivenRows,
    bundle: BundlePath = None,
    *,
    holdout: GivenRows | None = None,
    groups: GivenGroups = None,
    ood: GivenRows | None = None,
    members: int | None = None,
    anchored: bool = True,
    output_kind: str | None = None,
    levels: Sequence[float] | None = None,
    seed: int = 0,
    output: BundlePath = None,
    force: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    threads: int | None = None,
    max_batch_tokens: int | None = None,
    on_progress: ShowStep = lambda step, fraction: None,
) -> FittedHead:
    """Add the method ensemble, laplace, bbb, prior, gaussian or quantile, from labelled rows.

    Each argument is the flag of `edgeuq fit METHOD` with the same name, and `anchored=False` is
    `--no-anchor`. The rows of `holdout`, else a part of `data` that is set aside, decide when the
    training stops. The head goes into the bundle, or into a copy at `output`, and replaces one
    fitted before. It needs the `export` extra.
    """
    opened = open_snapshot(bundle)
    recipe = make_recipe(
        opened,
        method,
        has_ood=ood is not None,
        members=members,
        anchored=anchored,
        output_kind=output_kind,
        levels=levels,
        seed=seed,
    )
    target = check_output(opened, output, force)
    on_progress("Loading PyTorch", None)
    with needs_extra("export", "Fitting a head"):
        from edgeuq.fit.heads.trainers import train_head
    engine = open_engine(opened, LoadOptions(device, threads, max_batch_tokens))
    examples = read_examples(engine, data, holdout, ood, reading, on_progress, groups)
    del engine  # training has no use for the encoder, or for its memory
    trained = train_head(recipe, examples, opened.manifest, on_progress)

    held_out = examples.known.held_out
    draws = trained.draw(held_out)
    if not np.isfinite(draws.samples).all():
        raise EdgeuqError("The head's outputs are not finite. Check the files for extreme values.")
    store_head(
        opened,
        method,
        trained.head,
        trained.content,
        examples.hashes,
        target,
        force,
        examples.training_hashes,
        examples.columns,
    )
    plain = Draws(held_out.outputs[:, None], held_out.outputs)
    metric, of_model = _first_figure(opened.manifest.heads["softmax"].output, plain, held_out.truth)
    return FittedHead(
        method=method,
        measures=trained.head.measures(),
        rows=len(examples.known.train),
        held_out_rows=len(held_out),
        metric=metric,
        of_model=of_model,
        of_head=_first_figure(trained.head.output, draws, held_out.truth)[1],
        size=len(trained.content),
    )


def store_head(
    bundle: Bundle,
    method: str,
    head: Head,
    content: bytes,
    hashes: Array,
    target: Path | None = None,
    force: bool = False,
    training_hashes: Array | None = None,
    columns: tuple[str, ...] = (),
) -> Bundle:
    """In one swap, which also drops whatever was fitted to an earlier head of that name."""
    records = (
        []
        if training_hashes is None
        else [fitted_parts.training_part(training_hashes, fitted_parts.HEAD)]
    )
    records.append(pack_part(fitted_parts.HEAD, {"method": method}, {}, hashes))
    dropped: list[str] = []

    def change(manifest: Manifest) -> Manifest:
        stale = [part for part in manifest.parts if part.fitted_to.get("method") == method]
        dropped.extend(part.kind for part in stale)
        parts = tuple(part for part in manifest.parts if part not in stale)
        return replace(manifest, heads=manifest.heads | {method: head}, parts=parts)

    files = {head.graphs[0].file: content}
    updated = store_parts(
        bundle,
        records,
        target,
        force,
        check_policy_is_kept,
        columns=columns,
        files=files,
        first=change,
    )
    if fitted_parts.CALIBRATION in dropped:
        warn(
            f"The calibration of the earlier {method} head went with it. Calibrate the new one "
            f"with: edgeuq calibrate DATA --method {method}"
        )
    return updated


def _first_figure(output: Output, draws: Draws, truth: Array) -> tuple[str, float]:
    task = TASK_OF_KIND[output.kind]
    summary = task.kinds[output.kind](draws, output, np.empty(0))
    return next(iter(task.figures(task.outcomes(summary, truth), ()).items()))
