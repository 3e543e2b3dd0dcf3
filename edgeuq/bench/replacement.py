"""Whether a new bundle should replace an old one, by their answers to the same rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.datasets import piece_size
from edgeuq.bench.intervals import paired, share
from edgeuq.bench.results import Difference, Replacement
from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError, holding_warnings
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.policy import LIMITS, Asked, exits_early, plan_for
from edgeuq.tables import Rows
from edgeuq.uncertainty.evidence import among

_MOST_LISTED = 1000


class Answers(NamedTuple):
    errors: Array  # bool, or for a regression each row's absolute error
    defer: Array | None
    max_error: float | None = None

    def breaks_its_limit(self, rows: Rows) -> bool:
        """By more than chance explains."""
        if self.max_error is None or self.defer is None or self.defer.all():
            return False
        return share(self.errors[~self.defer], among(rows.groups, ~self.defer)).low > self.max_error


def answers_of(bundle: Bundle, rows: Rows, asked: Asked, loading: LoadOptions) -> Answers:
    """By its policy, with any limits that were given and that its calibration supports."""
    assert rows.truth is not None and rows.unknown is not None
    manifest = bundle.manifest
    own = {name: asked[name] for name in asked.keys() & {"policy"}}
    engine = open_engine(bundle, loading._replace(early_exit=exits_early(manifest, own)))
    with holding_warnings():  # the bench has given them
        try:
            plan = plan_for(engine, own | {name: asked[name] for name in asked.keys() & LIMITS})
        except OptionError:
            plan = plan_for(engine, own)
    scored = [
        (scores.prediction, getattr(scores, "defer", None))
        for scores in (plan.score(piece.inputs) for piece in rows.pieces(piece_size(plan)))
    ]
    given = np.concatenate([prediction for prediction, _ in scored])
    defer = np.concatenate([each for _, each in scored]) if plan.deferral else None
    if manifest.task.why_not_defer:
        errors = np.abs(given - rows.truth)
        return Answers(
            (errors / rows.truth.std(0).clip(1e-12)).mean(1) if errors.ndim > 1 else errors, defer
        )
    lists = manifest.task.lists_labels
    differs = (given != rows.truth).any(axis=1) if lists else given != plan.labels[rows.truth]
    return Answers(differs | (rows.unknown != ""), defer, plan.options.max_error)


def compare_answers(names: tuple[str, str], old: Answers, new: Answers, rows: Rows) -> Replacement:
    def differences() -> Iterator[tuple[str, Array, Array]]:
        is_share = old.errors.dtype == bool
        yield "wrong" if is_share else "mean absolute error", old.errors, new.errors
        if old.defer is not None and new.defer is not None:
            yield "deferred", old.defer, new.defer
            if is_share:
                yield "accepted and wrong", old.errors & ~old.defer, new.errors & ~new.defer

    is_as_strict = (new.max_error or 1) <= (old.max_error or 0)
    harm = new.errors.astype(float) - old.errors
    # Of equals, those come first that the new bundle accepts.
    order = np.lexsort((np.zeros(len(harm)) if new.defer is None else new.defer, -harm))
    return Replacement(
        old=names[0],
        new=names[1],
        differences=tuple(
            Difference(
                name=name,
                old=float(before.mean()),
                new=float(after.mean()),
                change=paired(before, after, rows.groups),
                is_share=before.dtype == bool,
            )
            for name, before, after in differences()
        ),
        better=int((harm < 0).sum()),
        worse=int((harm > 0).sum()),
        worse_rows=tuple(rows.numbers[order[harm[order] > 0][:_MOST_LISTED]].tolist()),
        mends_promise=is_as_strict
        and old.breaks_its_limit(rows)
        and not new.breaks_its_limit(rows),
    )


def replacement_text(found: Replacement) -> list[str]:
    """The verdict, and then its grounds."""
    changes = [each.change for each in found.differences]
    # Two bundles under one limit may fill it differently, so that counts only as a trade.
    gains, losses = any(e.high < 0 for e in changes[:2]), any(e.low > 0 for e in changes[:2])
    lets_more_through = any(each.low > 0 for each in changes[2:])
    verdict = f"These rows show no clear difference between {found.old} and {found.new}."
    if found.mends_promise:
        verdict = f"Replace {found.old} with {found.new}: only that keeps its limit on errors here."
    elif gains and (losses or lets_more_through):
        verdict = f"{found.new} is better than {found.old} in one way, and worse in another."
    elif gains:
        verdict = f"Replace {found.old} with {found.new}."
    elif losses or lets_more_through:
        verdict = f"Keep {found.old}: {found.new} is worse."
    worst = f", first of all rows {', '.join(map(str, found.worse_rows[:8]))}" * bool(found.worse)
    counts = f"{found.better:,} rows got better, and {found.worse:,} got worse{worst}."
    return [verdict, *map(_difference_text, found.differences), counts]


def _difference_text(found: Difference) -> str:
    scale, style, unit = (100, ".1f", "%") if found.is_share else (1, ".3g", "")
    old, new = (f"{scale * each:{style}}{unit}" for each in (found.old, found.new))
    value, low, high = (f"{scale * each:+{style}}" for each in vars(found.change).values())
    change = f"{value}{' points' * found.is_share}"
    return f"{found.name.capitalize()}: {old} to {new}, a change of {change} ({low} to {high})."
