"""What to do: the way to score that `choice` picks, its promise and its price."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from edgeuq.bench.choice import ALLOWANCE, Offer, choose
from edgeuq.bench.formatting import milliseconds, percent, written
from edgeuq.bench.results import (
    Choice,
    Estimate,
    MeasureQuality,
    MethodResult,
    Quality,
    Recommendation,
    Results,
    Run,
    Settings,
)
from edgeuq.bench.tasks import JUDGES
from edgeuq.bench.tasks.judge import Judge
from edgeuq.bench.variants import BASELINE
from edgeuq.tables.table import show_some
from edgeuq.uncertainty.evidence import CONFIDENCE, as_percent

_SIZES = ("interval_width", "set_size")


@dataclass(frozen=True)
class Fact:
    title: str
    verdict: str
    note: str


@dataclass(frozen=True)
class Action:
    facts: tuple[Fact, ...]
    command: str
    caution: str = ""


@dataclass(frozen=True)
class Deferring:
    """How the rows fared under the limits."""

    measure: str  # empty where no limit reads one
    max_error: float | None
    deferred: Estimate
    accepted_error: Estimate | None  # None if every row was deferred

    @property
    def is_broken(self) -> bool:
        return bool(self.accepted_error and self.accepted_error.low > (self.max_error or 1))


@dataclass(frozen=True)
class Pick:
    """A way of scoring, and what it costs beside time. Without a promise, it has no `cost`."""

    run: Run
    method: MethodResult
    deferring: Deferring | None = None
    cost: tuple[str, Estimate] | None = None  # a metric, and its figure

    def offer(self, settings: Settings) -> Offer:
        if self.cost is None:
            price = _price_in_hindsight(self.method.raw or Quality(), settings)
        else:
            price = self.cost[1].value if self.deferring else math.log(self.cost[1].value + 1e-30)
        # Samples from the same encoder never cost less than none, whatever the clock said.
        is_staged = "--early-exit" in self.method.options
        plain = (m for m in self.run.methods if ("--early-exit" in m.options) == is_staged)
        return Offer(price, max(self.method.latency.mean_ms, next(plain).latency.mean_ms))

    @property
    def is_policy(self) -> bool:
        own, measure = self.method.policy_measure, self.deferring and self.deferring.measure
        return own is not None and (not measure or measure == own)


def _price_in_hindsight(raw: Quality, settings: Settings) -> float:
    """Of a method that promises nothing yet. Its errors tell apart those that would defer all."""
    if "rmse" in raw.metrics:
        return math.log(raw.metrics["rmse"].value + 1e-30)
    curve = next(iter(raw.measures.values()), MeasureQuality()).curves.get("risk_coverage", ())
    accepted = max((at.x for at in curve if at.y <= (settings.max_error or 1)), default=0.0)
    return 1 - accepted + sum(at.y for at in curve[-1:])


class _Terms(NamedTuple):
    """A promise and its price, the flags of `score` that make it, and any reason to doubt it."""

    facts: tuple[Fact, Fact]
    flags: list[str]
    caution: str


def deferring_by(quality: Quality, measure: str | None) -> Deferring | None:
    """With a measure, under a limit on errors by it. Without one, under the other limits alone."""
    figures = quality.metrics if measure is None else quality.measures[measure].metrics
    if (accepted := figures.get("accepted")) is None:
        return None
    deferred = Estimate(1 - accepted.value, 1 - accepted.high, 1 - accepted.low)
    limit = figures["max_error"].value if "max_error" in figures else None
    return Deferring(measure or "", limit, deferred, figures.get("accepted_error"))


def deferrals(quality: Quality, settings: Settings) -> list[Deferring]:
    """That by the default measure comes first."""
    by_error = settings.max_error is not None and not settings.max_width
    found = (deferring_by(quality, each) for each in (quality.measures if by_error else [None]))
    return [each for each in found if each]


def rivals(results: Results) -> list[Pick]:
    """Those that keep the strictest promise. Where none keeps any, all."""
    methods = [(run, method) for run in results.runs for method in run.methods]
    calibrated = [(run, each, each.calibrated) for run, each in methods if each.calibrated]
    deferring = [
        (Pick(run, method, found, ("deferred", found.deferred)), found)
        for run, method, quality in calibrated
        for at, found in enumerate(deferrals(quality, results.settings))
        if not at or found.max_error == results.settings.max_error
    ]
    ranks = [(found.max_error or 0, found.is_broken) for _, found in deferring]
    best = [each for (each, _), rank in zip(deferring, ranks, strict=True) if rank == min(ranks)]
    defers = results.settings.other_limits or results.settings.max_error is not None
    covering = [
        Pick(run, method, None, (name, quality.metrics[name]))
        for run, method, quality in calibrated
        for name in _SIZES[: 1 if defers else 2]
        if name in quality.metrics and not results.settings.other_limits
    ]
    found = best or covering or [Pick(*each[:2]) for each in calibrated or methods]
    return sorted(found, key=lambda each: not each.is_policy)


def pick(results: Results) -> Pick:
    found = rivals(results)
    offers = [each.offer(results.settings) for each in found]
    return found[choose(offers, min(offer.price for offer in offers))]


def recommendations(results: Results) -> tuple[Recommendation, ...]:
    """The pick as the results file holds it."""
    chosen, found = pick(results), rivals(results)
    if chosen.cost is None:
        return ()

    def choice(each: Pick) -> Choice:
        assert each.cost is not None
        return Choice(
            bundle=each.run.bundle,
            name=each.method.name,
            method=each.method.method,
            calibrated=True,
            measure=(each.deferring and each.deferring.measure) or None,
            options=(*each.method.options, *_measure_flags(each)),
            figure=each.cost[1],
            mean_ms=each.method.latency.mean_ms,
        )

    return (
        Recommendation(
            purpose="errors" if chosen.deferring else "probabilities",
            device=chosen.run.device,
            metric=chosen.cost[0],
            compared=len(found),
            chosen=choice(chosen),
            best=choice(min(found, key=lambda each: each.offer(results.settings).price)),
            softmax_is_enough=chosen.method.method == BASELINE and not _measure_flags(chosen),
        ),
    )


def _measure_flags(chosen: Pick) -> list[str]:
    measure, quality = chosen.deferring and chosen.deferring.measure, chosen.method.calibrated
    is_default = not measure or not quality or measure == next(iter(quality.measures))
    return [] if is_default else ["--measure", str(measure).replace("_", "-")]


def action(results: Results, paths: Mapping[str, str] | None = None) -> Action:
    """`paths` locates each bundle, where the caller knows it."""
    chosen, settings = pick(results), results.settings
    run, judge, quality = chosen.run, JUDGES[chosen.run.task], chosen.method.calibrated
    place = ["-b", (paths or {}).get(run.bundle, run.bundle)]
    place += [] if run.device == "cpu" else ["--device", run.device]
    way = [*["--no-policy"] * run.has_policy, *chosen.method.options]
    method = _method_fact(results, chosen)
    if not (results.data and results.data.labelled):
        return Action((method,), shlex.join(["edgeuq", "score", "INPUT", *place]))
    if quality is None or chosen.cost is None:
        note = (
            f"Calibrate it on other labelled rows for {judge.calibration_gives}. Then bench again."
        )
        promise = Fact("Promise", "None until it is calibrated", note)
        if quality is not None:
            asked = shlex.join(_limit_flags(settings, judge)) or f"--coverage {settings.coverage:g}"
            note = f"The calibration cannot support `{asked}`. Try more rows, or a looser level."
            promise = Fact("Promise", "None at this level", note)
        calibrate = ["edgeuq", "calibrate", "DATA", *place, *chosen.method.options]
        return Action((method, promise), shlex.join(calibrate))
    if chosen.deferring:
        terms = _deferring(chosen.deferring, quality, judge, settings)
    else:
        terms = (_covering if judge.intervals else _with_sets)(quality, settings)
    is_stored = chosen.is_policy and not (
        chosen.deferring and chosen.deferring.max_error != settings.max_error
    )
    flags = [] if is_stored else [*way, *_measure_flags(chosen), *terms.flags]
    command = shlex.join(["edgeuq", "score", "INPUT", *place, *flags])
    return Action((method, *terms.facts), command, terms.caution)


def _method_fact(results: Results, chosen: Pick) -> Fact:
    name = f"Calibrated {chosen.method.name}" if chosen.method.calibrated else chosen.method.name
    if len({run.bundle for run in results.runs}) > 1:
        name += f" from {chosen.run.bundle}"
    if len({run.device for run in results.runs}) > 1:
        name += f" on {chosen.run.device}"
    note = f"A row takes {milliseconds(chosen.method.latency.mean_ms)} ms."
    if (count := len(rivals(results))) > 1:
        within = f" that defers at most {100 * ALLOWANCE:g} points more than the least"
        if not chosen.deferring:
            within = f" whose answers are at most {ALLOWANCE:.0%} wider than the narrowest"
        note += f" Of {count} ways to score, it is the fastest{within * bool(chosen.cost)}."
    if chosen.deferring and chosen.deferring.measure:
        note += f" It ranks rows by {chosen.deferring.measure.replace('_', '-')}."
    return Fact("Method", name, note)


def _limit_flags(settings: Settings, judge: Judge) -> list[str]:
    flags = ["--coverage", str(settings.coverage)] if judge.intervals else []
    by_error = {} if judge.intervals else {"max_error": settings.max_error}
    for name, limit in (by_error | settings.other_limits).items():
        each = [f"{k}={v}" for k, v in limit.items()] if isinstance(limit, dict) else [limit]
        flags += [word for one in each if one for word in (f"--{name.replace('_', '-')}", str(one))]
    return flags


def _deferring(found: Deferring, quality: Quality, judge: Judge, settings: Settings) -> _Terms:
    error, deferred = found.accepted_error, written("deferred", found.deferred)
    promises, notes, caution = [], [], ""
    if found.max_error is not None:
        promises.append(f"at most {as_percent(found.max_error)} wrong")
        notes.append(f"It holds among the accepted rows, with {CONFIDENCE:.0%} confidence.")
    if error and (right := quality.metrics.get(judge.right_share)):
        # From the figure as it is written, so that the two add up.
        wrong = percent(1 - float(written(judge.right_share, right).value))
        among_accepted = written("accepted_error", error).value
        notes.append(
            f"Here {among_accepted} of the accepted were wrong, against {wrong} of all rows."
        )
        notes += [judge.wrong_means] if judge.wrong_means else []
    is_broken = found.is_broken
    for label, limit in (settings.max_miss or {}).items():
        promises.append(f"at most {as_percent(limit)} of {label} missed")
        if missed := quality.metrics.get(f"missed:{label}"):
            notes.append(f"At most {percent(missed.value)} of {label} was missed here.")
            is_broken |= missed.low > limit
    if settings.max_width or (judge.intervals and not promises):
        promises.append(f"{as_percent(settings.coverage)} of accepted intervals hold the target")
        if covered := quality.metrics.get("accepted_coverage"):
            notes.append(f"It holds on average. Here {percent(covered.value)} held it.")
            is_broken |= covered.high < settings.coverage
    price = [f"Expect {deferred.low} to {deferred.high} on other rows like these."]
    price += ["A person or a larger model must answer them."] if found.deferred.value else []
    if found.max_error is not None and found.max_error != settings.max_error:
        notes.append(f"The calibration rows cannot support {as_percent(settings.max_error or 0)}.")
        price += ["A looser limit would defer fewer."] if found.deferred.value else []
    promise = ", and ".join(promises) or "unfamiliar rows are deferred"
    facts = (
        Fact("Promise", promise[0].upper() + promise[1:], " ".join(notes)),
        Fact("Deferred", f"{deferred.value} of the rows", " ".join(price)),
    )
    if is_broken:
        caution = (
            "These rows break the promise by more than chance explains, so the calibration rows "
            "are probably unlike them. Calibrate on rows like these."
        )
    return _Terms(facts, _limit_flags(replace(settings, max_error=found.max_error), judge), caution)


def _covering(quality: Quality, settings: Settings) -> _Terms:
    covered, width = quality.metrics["interval_coverage"], quality.metrics["interval_width"]
    own = {
        name.partition(":")[2]: each
        for name, each in quality.metrics.items()
        if name.startswith("interval_width:")
    }
    widths = [f"{written('interval_width', each).value} for {name}" for name, each in own.items()]
    facts = (
        Fact(
            "Promise",
            as_percent(settings.coverage)
            + (" of rows have all targets covered" if own else " of intervals hold the target"),
            "It holds on average over rows and calibrations. Here "
            f"{written('interval_coverage', covered).value} held it.",
        ),
        Fact(
            "Mean width",
            show_some(widths, 3) or written("interval_width", width).value,
            "It is in the target's units. Every row gets an interval, and none is deferred.",
        ),
    )
    caution = ""
    if covered.high < settings.coverage:
        caution = (
            "These rows fall short of the promise. Either the calibration rows are unlike them, "
            "or they were too few to come near that average. Calibrate on more rows like these."
        )
    return _Terms(facts, ["--coverage", str(settings.coverage)], caution)


def _with_sets(quality: Quality, settings: Settings) -> _Terms:
    covered, size = (
        written(name, quality.metrics[name]).value for name in ("coverage", "set_size")
    )
    facts = (
        Fact(
            "Promise", f"A coverage of {as_percent(settings.coverage)}", f"Here it was {covered}."
        ),
        Fact("Mean set size", size, "Every row gets a set, and none is deferred."),
    )
    return _Terms(facts, ["--coverage", str(settings.coverage)], "")


def next_steps(results: Results) -> Iterator[str]:
    """What was not compared, and how to add it."""
    methods = [method for run in results.runs for method in run.methods]
    if not (results.data and results.data.labelled):
        yield "To measure the quality of the predictions, give a data file with labels."
    if len({bool(each.calibrated) for each in methods if each.raw}) > 1:
        yield "Only the calibrated methods could be advised. Calibrate the others to compare them."
    chosen = pick(results).method
    has_novelty = chosen.calibrated and "novelty" in chosen.calibrated.measures
    if has_novelty and not results.settings.max_novelty:
        yield "To defer unfamiliar rows too, add `--max-novelty 0.99` to `edgeuq score`."
    if results.ood and not any(m.raw and "novelty" in m.raw.measures for m in methods):
        yield "`edgeuq fit novelty` adds a measure that is made for finding novel input."
    elif results.data and results.data.labelled and not results.ood:
        yield "To compare ways of finding novel input, add `--ood FILE` to `edgeuq bench`."


def only_the_policy(results: Results) -> Results:
    """Without the other methods, and with no other measure that could be advised."""

    def narrowed(method: MethodResult) -> MethodResult:
        quality = method.calibrated or Quality()
        measures = {
            name: replace(each, metrics={n: f for n, f in each.metrics.items() if n != "accepted"})
            for name, each in quality.measures.items()
            if name != method.policy_measure
        }
        return replace(method, calibrated=replace(quality, measures=quality.measures | measures))

    runs = (
        replace(
            run, methods=tuple(narrowed(m) for m in run.methods if m.policy_measure is not None)
        )
        for run in results.runs
    )
    return replace(results, runs=tuple(runs))
