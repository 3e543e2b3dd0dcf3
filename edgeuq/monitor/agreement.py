"""Refusing results that other options gave, or another calibration, as far as they show it."""

import inspect
from collections.abc import Iterator, Sequence
from itertools import dropwhile

import numpy as np

from edgeuq.arrays import Array
from edgeuq.errors import OptionError
from edgeuq.monitor.logs import Record, is_blank
from edgeuq.monitor.tasks import (
    WATCHES,
    Fields,
    in_any_target,
    surely_above,
    surely_below,
    width_sides,
)
from edgeuq.runtime.plan import ResultRules
from edgeuq.spelling import option
from edgeuq.uncertainty.limits import CUT, NOVEL
from edgeuq.uncertainty.scores import Scores

_RESULT_FIELDS = inspect.get_annotations(Scores).keys()
_LIMITS = ("--max-error", "--max-miss", "--max-novelty", "--max-width")
# Any other field comes with the method, or with a fit.
_FLAGS_OF_FIELD = {
    **dict.fromkeys(("set", "lower", "upper"), ("--coverage",)),
    **dict.fromkeys(("defer", "defer_reason"), _LIMITS),
    "exit": ("--early-exit",),
}
_MAY_BE_DROPPED = {"probabilities", "defer_reason"}  # for its size, and for being null


def check_names(
    records: Sequence[Record], rows: Array, template: Fields, targets: Sequence[str]
) -> None:
    checked = set()
    for record, row in zip(records, rows.tolist(), strict=True):
        if (names := tuple(record)) in checked:
            continue
        checked.add(names)
        record = _with_whole_fields(record, targets)
        names = tuple(record)
        if "prediction" not in record:
            raise OptionError(
                f"Row {row} is not a result: it has no `prediction`. Give what `edgeuq score` "
                "wrote."
            )
        missing = [name for name in template if name not in {*record, *_MAY_BE_DROPPED}]
        # Kept columns come first, and may have any name.
        own = dropwhile("prediction".__ne__, names)
        extra = [
            n for n in own if n in _RESULT_FIELDS - template.keys() and not is_blank(record[n])
        ]
        # The options are the likelier cause, and early exit changes other fields too.
        for name in sorted(missing + extra, key=lambda name: name not in _FLAGS_OF_FIELD)[:1]:
            has = f"has {'no ' * (name in missing)}`{name}`"
            if name == "novelty":
                raise OptionError(
                    f"Row {row} {has}, so it was scored {'before' if name in missing else 'with'} "
                    "a `fit novelty`, unlike this bundle. Name the bundle as it was then."
                )
            raise misfit(row, has, _FLAGS_OF_FIELD.get(name, ("--method", "--raw")))


def _with_whole_fields(record: Record, targets: Sequence[str]) -> Record:
    """In CSV, a field of several targets is a column for each. The first then stands for it."""
    whole = {f"{name}_{target}": name for name in _RESULT_FIELDS for target in targets[:1]}
    return {whole.get(name, name): cell for name, cell in record.items()}


def check_values(fields: Fields, rows: Array, rules: ResultRules) -> None:
    for is_otherwise, finding, flags in _tests(fields, rules):
        if is_otherwise.any():
            row = int(rows[is_otherwise.argmax()])
            raise misfit(row, finding, flags)


def misfit(row: int, finding: str, flags: Sequence[str]) -> OptionError:
    return OptionError(
        f"Row {row} {finding}, so it does not fit these options. Check "
        f"{' and '.join(map(option, flags))} against what `score` was given, and name the bundle "
        "as it was calibrated then."
    )


def _tests(fields: Fields, rules: ResultRules) -> Iterator[tuple[Array, str, Sequence[str]]]:
    watch, output = WATCHES[rules.bundle.manifest.task.name], rules.head.output
    if rules.head.sampler == "none" and not rules.sampling.early_exit:
        otherwise = watch.calibrated_otherwise(fields, rules.calibrator, output)
        yield otherwise, "is calibrated in another way", ("--raw", "--method")
    if rules.measure:
        stated, own = fields["uncertainty"], fields[rules.measure]
        otherwise = in_any_target(surely_above(stated, own) | surely_below(stated, own))
        yield otherwise, f"has an `uncertainty` that is not its `{rules.measure}`", ("--measure",)
    if rules.cover:
        otherwise = watch.covered_otherwise(
            fields, rules.cover, output, rules.bundle.manifest.labels
        )
        flags: tuple[str, ...] = (
            ("--coverage", "--keep-top") if "set" in fields else ("--coverage",)
        )
        flags += ("--max-width",) * (rules.cover.widest is not None)
        yield otherwise, "has a set or an interval of another size", flags
    if rules.deferral:
        yield _deferred_otherwise(fields, rules), "is deferred by other thresholds", _LIMITS


def _deferred_otherwise(fields: Fields, rules: ResultRules) -> Array:
    deferral, reasons = rules.deferral, fields["defer_reason"]
    assert deferral is not None
    # For each reason in turn, the rows to which it surely applies, and those to which it cannot.
    tests = {}
    if (level := deferral.novel_above) is not None:
        tests["novel"] = _sides(1 - fields["novelty"], 1 - level)[::-1]  # its digits are near 1
    if floors := deferral.miss_floors:
        manifest = rules.bundle.manifest
        given = manifest.task.answers(fields["prediction"], manifest.labels)
        chances = np.where(given[:, list(floors)], -1, fields["probabilities"][:, list(floors)])
        above, below = _sides(chances, np.array(list(floors.values())))
        tests["may-miss"] = np.asarray(above.any(axis=1)), np.asarray(below.all(axis=1))
    if deferral.uncertain_above is not None:
        tests["uncertain"] = _sides(fields["uncertainty"], deferral.uncertain_above)
    if rules.cover and rules.cover.widest is not None:
        tests["too-wide"] = width_sides(fields, rules.cover.widest)
    # No other field shows a cut, or an unknown category.
    is_undecided = (reasons != CUT) | (not deferral.defers_cut)
    if NOVEL not in tests and (table := rules.bundle.manifest.table) and table.cells.categories:
        is_undecided &= reasons != NOVEL
    otherwise = fields["defer"] != reasons.astype(bool)
    for reason, (applies, cannot) in tests.items():
        otherwise |= is_undecided & np.where(reasons == reason, cannot, applies)
        is_undecided &= reasons != reason
    return np.asarray(otherwise | (is_undecided & fields["defer"]))


def _sides(values: Array, limit: Array | float) -> tuple[Array, Array]:
    return surely_above(values, limit), surely_below(values, limit)
