"""What is watched: the reference and each promise, as yes-or-no events with a bound on each."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from edgeuq.arrays import Array
from edgeuq.monitor.cusum import highest_rates
from edgeuq.monitor.state import Condition
from edgeuq.monitor.tasks import WATCHES, Fields, missed, uncovered, wrong
from edgeuq.runtime.rules import ResultRules
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import conformal_rank
from edgeuq.uncertainty.evidence import CONFIDENCE
from edgeuq.uncertainty.reference import Reference, marks_of_ranks

_RISK = 1 - CONFIDENCE  # that the rows behind a bound were an unlucky sample
_FEWEST_TO_FALL = 10  # an answer with fewer reference rows could vanish, and prove nothing
_MOST_DRAWN = 6
_GROSS = 0.99

_Bounds = Callable[[Array, int, int], Array]  # from counts, their rows, and the tests that share


class Event(NamedTuple):
    """It reads: `moved`: since about row 9, 3 of 4 `among` `happened`, `against`."""

    moved: str
    happened: str
    against: str
    condition: Condition
    bound: float  # the highest rate that is no change
    among: str = "rows"


@dataclass(frozen=True, eq=False)
class Subject:
    what: str
    title: str
    events: Sequence[Event]
    # [rows, events], from the fields and the truth. NaN where a row says nothing of an event.
    hits: Callable[[Fields, Array], Array]
    needs_labels: bool = False
    drawn: Sequence[int] = range(_MOST_DRAWN)  # the events that a summary keeps a history of

    def __post_init__(self) -> None:
        object.__setattr__(self, "drawn", [at for at in self.drawn if at < len(self.events)])


def subjects_of(rules: ResultRules, fit: Calibration, reference: Reference) -> list[Subject]:
    profile = reference.raw if rules.options.raw else reference.calibrated
    marks = {name: (table, reference.rows) for name, table in profile.marks.items()}
    novelty, roughly = rules.novelty, []
    if not novelty or fit.novelty_file != rules.novelty_file:
        marks.pop("novelty", None)
        if novelty and novelty.ranked_only is not None:  # its held-out rows are the reference
            levels, rows = rules.bundle.manifest.task.marks["novelty"], novelty.held_out_rows
            marks = {"novelty": (marks_of_ranks(rows, levels), rows)} | marks
        elif novelty:
            roughly = [_of_gross_novelty()]
    risk = _RISK / (len(marks) + bool(len(profile.answers)))
    targets = rules.bundle.manifest.targets

    def bounds(counts: Array, rows: int, tests: int) -> Array:
        worth = reference.independent_share
        fewer = np.ceil(counts * worth - 1e-9)
        return highest_rates(fewer, math.ceil(rows * worth), risk / tests)

    subjects = [_of_number(name, *own, bounds, targets) for name, own in marks.items()]
    if len(profile.answers):
        subjects.append(_of_answers(rules, profile.answers, reference.rows, bounds))
    return [*roughly, *subjects, *_of_coverage(rules, fit), *_of_limits(rules)]


def share_text(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 or not share else f"{100 * share:.2g}%"


def _of_gross_novelty() -> Subject:
    """For ranks that may be among training rows, which are more familiar than any new row is."""
    told = "The novelty rose", f"had a novelty above {_GROSS}", "where half may"
    event = Event(*told, Condition(1, level=_GROSS, expected=0.5), 0.5)
    return Subject(
        "novelty", "Novelty", [event], lambda fields, _: fields["novelty"][:, None] > _GROSS
    )


def _of_number(
    key: str, marks: Array, rows: int, bounds_of: _Bounds, targets: Sequence[str]
) -> Subject:
    field, _, place = key.partition(".")
    of_target = f" of {targets[int(place)]!r}" if place else ""
    column = int(place) if place else 0
    sides, cuts, counts = marks
    bounds = bounds_of(counts, rows, len(counts))
    what = "confidence" if field == "least_confidence" else field
    events = []
    for side, cut, count, bound in zip(sides, cuts, counts, bounds, strict=True):
        # Enough digits to tell the cuts apart, also where they crowd together near 1.
        nearest = min((abs(cut - other) for other in cuts if other != cut), default=0) or abs(cut)
        decimals = max(0, 1 - math.floor(math.log10(min(nearest, abs(cut)) or 1)))
        rises, shown = (side > 0, cut) if what == field else (side < 0, 1 - cut)
        events.append(
            _in_reference(
                f"The {what}{of_target} {'rose' if rises else 'fell'}",
                f"had a {what} {'above' if rises else 'under'} {shown:,.{min(decimals, 12)}f}",
                Condition(int(side), level=float(cut), expected=float(count / rows)),
                bound,
            )
        )
    return Subject(
        f"{what}_{targets[column]}" if place else what,
        what.capitalize() + of_target,
        events,
        lambda fields, _: sides * np.atleast_2d(fields[field].T)[column, :, None] > sides * cuts,
    )


def _of_answers(rules: ResultRules, counts: Array, rows: int, bounds_of: _Bounds) -> Subject:
    labels, task = rules.bundle.manifest.labels, rules.bundle.manifest.task
    # Of two answers that exclude each other, one's fall is the other's rise.
    may_fall = len(counts) > 2
    common = np.flatnonzero((counts >= _FEWEST_TO_FALL) & may_fall)
    every = np.append(counts, rows - counts[common])
    bounds = bounds_of(every, rows, len(counts) * (1 + may_fall))
    changes = [(1, at) for at in range(len(counts))] + [(-1, at) for at in common]
    events = []
    for (side, at), count, bound in zip(changes, every, bounds, strict=True):
        label = labels[at] if at < len(labels) else None
        name = "no label" if label is None else repr(label)
        moved, given = ("more common", "given") if side > 0 else ("rarer", "not given")
        told = f"The prediction {name} became {moved}", f"were {given} {name}"
        events.append(
            _in_reference(*told, Condition(side, label, None, float(count / rows)), bound)
        )

    def hits(fields: Fields, truth: Array) -> Array:
        given = task.answers(fields["prediction"], labels)
        return np.hstack([given, ~given[:, common]])

    return Subject("prediction", "Mix of predictions", events, hits, drawn=_commonest(counts))


def _of_coverage(rules: ResultRules, fit: Calibration) -> Iterator[Subject]:
    """Coverage holds on average over calibration files, so this file's own may be a bit lower."""
    if (coverage := rules.options.coverage) is None:
        return
    labels, task = rules.bundle.manifest.labels, rules.bundle.manifest.task
    watch = WATCHES[task.name]
    counts, allowed = watch.coverage_rows(fit, labels), 1 - coverage
    widest = rules.deferral.widest_spans if rules.deferral else None
    if widest is not None and fit.spans is not None:
        counts = np.array([np.count_nonzero((fit.spans <= widest).all(axis=1))])
    rows_watched = "labelled rows" if widest is None else "accepted rows with a label"

    bounds = {}
    for rows in set(counts.tolist()):
        beyond = np.array([rows - conformal_rank(rows, coverage)])
        has_limit = beyond[0] >= 0  # or else the label is in every set
        bounds[rows] = highest_rates(beyond, rows, _RISK / len(counts))[0] if has_limit else allowed
    events = [
        Event(
            "The promise of coverage is broken",
            "were not covered",
            f"where a coverage of {coverage} allows {share_text(allowed)}",
            Condition(1, labels[at] if fit.per_class else None, float(coverage), float(allowed)),
            max(bounds[rows], allowed),
            f"labelled rows of {labels[at]!r}" if fit.per_class else rows_watched,
        )
        for at, rows in enumerate(counts.tolist())
    ]
    yield Subject(
        "coverage",
        "Rows that are not covered",
        events,
        partial(uncovered, rules.bundle.manifest, fit.per_class, widest is not None),
        needs_labels=True,
        drawn=_commonest(counts),
    )


def _of_limits(rules: ResultRules) -> Iterator[Subject]:
    """The limits on errors and misses have their confidence already, and are their own bounds."""
    if (deferral := rules.deferral) is None:
        return
    manifest, labels = rules.bundle.manifest, rules.bundle.manifest.labels
    if (limit := rules.options.max_error) is not None:
        event = _within_limit("errors", "were wrong", limit, limit, "accepted rows with a label")
        title = "Errors among accepted rows"
        yield Subject("max-error", title, [event], partial(wrong, manifest), needs_labels=True)
    if deferral.miss_limits:
        events = [
            _within_limit(
                "misses", "were missed", each, each, f"labelled rows of {labels[at]!r}", labels[at]
            )
            for at, each in deferral.miss_limits.items()
        ]
        hits = partial(missed, manifest, list(deferral.miss_limits))
        yield Subject("max-miss", "Misses", events, hits, needs_labels=True)
    if rules.novelty and (level := deferral.novel_above) is not None:
        rows = rules.novelty.held_out_rows
        (bound,) = highest_rates(marks_of_ranks(rows, [level])[2], rows, _RISK)
        yield Subject(
            "max-novelty",
            "Rows deferred as novel",
            [_within_limit("novelty", "were deferred as novel", 1 - level, bound, "rows")],
            lambda fields, _: (fields["defer_reason"] == "novel")[:, None],
        )


def _in_reference(moved: str, happened: str, condition: Condition, bound: float) -> Event:
    against = f"against {share_text(condition.expected)} of the calibration rows"
    return Event(moved, happened, against, condition, float(bound))


def _within_limit(
    on: str, happened: str, allowed: float, bound: float, among: str, label: str | None = None
) -> Event:
    moved, against = f"The limit on {on} is exceeded", f"where it allows {share_text(allowed)}"
    condition = Condition(label=label, expected=float(allowed))
    return Event(moved, happened, against, condition, float(bound), among)


def _commonest(counts: Array) -> list[int]:
    return [int(at) for at in np.argsort(-counts, kind="stable")[:_MOST_DRAWN]]
