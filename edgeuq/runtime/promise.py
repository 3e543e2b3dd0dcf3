"""What a way of scoring promises, and how many rows that is expected to cost."""

import numpy as np

from edgeuq.runtime import fitted_parts
from edgeuq.runtime.rules import ResultRules
from edgeuq.uncertainty.evidence import CONFIDENCE, as_percent


def promise_of(rules: ResultRules) -> str | None:
    """One sentence, or None where no limit is set."""
    options, manifest = rules.options, rules.bundle.manifest
    wrong = "have a wrong list of labels" if manifest.task.lists_labels else "are wrong"
    tested = []
    if options.max_error is not None:
        tested.append(f"at most {as_percent(options.max_error)} of accepted answers {wrong}")
    for label, limit in (rules.deferral.miss_limits if rules.deferral else {}).items():
        name = manifest.labels[label]
        tested.append(f"at most {as_percent(limit)} of the rows that are {name} are missed")
    clauses = [f"{each}, with {CONFIDENCE:.0%} confidence" for each in tested]
    if options.coverage is not None:
        clauses.append(_coverage(rules, as_percent(options.coverage)))
    if options.max_novelty is not None:
        clauses.append(f"rows stranger than {as_percent(options.max_novelty)} of them are deferred")
    return f"On rows like the calibration's, {'; '.join(clauses)}." if clauses else None


def _coverage(rules: ResultRules, level: str) -> str:
    task, widest = rules.bundle.manifest.task, rules.options.max_width
    if task.why_not_defer and widest is None:
        return f"{level} of intervals hold the truth, on average"
    if task.why_not_defer:
        limits = (
            [f"{w:g} for {n}" for n, w in widest] if isinstance(widest, tuple) else [f"{widest:g}"]
        )
        return (
            f"{level} of accepted intervals hold the truth, on average, and none is wider than "
            + " or ".join(limits)
        )
    fit = fitted_parts.read_calibration(rules.bundle, rules.sampling)
    held = (
        f"sets hold {level} of the true labels"
        if task.lists_labels
        else f"{level} of sets hold the true label"
    )
    return f"{held}, on average{' within each class' * bool(fit and fit.per_class)}"


def expected_deferral(rules: ResultRules) -> float:
    """The share of the calibration's rows that these rules defer."""
    deferral, fit = rules.deferral, fitted_parts.read_calibration(rules.bundle, rules.sampling)
    if deferral is None or fit is None:
        return 0.0
    kept, familiar = fit.decided() if deferral.defers_cut else np.ones_like(fit.mistakes), 1.0
    if deferral.novel_above is not None:
        if fit.novelty_file == rules.novelty_file and "novelty" in fit.measures:
            kept = kept & (fit.measures["novelty"] <= deferral.novel_above)
        else:
            familiar = deferral.novel_above
    if deferral.miss_floors and (
        chances := fitted_parts.read_chances(rules.bundle, rules.sampling, fit)
    ):
        kept = kept & ~chances.deferred(deferral.miss_floors, fit.mistakes)
    if deferral.uncertain_above is not None:
        kept = kept & (fit.measures[str(rules.measure)] <= deferral.uncertain_above)
    if deferral.widest_spans is not None and fit.spans is not None:
        kept = kept & (fit.spans <= deferral.widest_spans).all(axis=1)
    return float(1 - familiar * kept.mean())
