"""What to do: the cheapest way to score that is as good as the best, its promise and its price."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from edgeuq.bench.formatting import limit_text, metric_title, milliseconds, percent, written
from edgeuq.bench.intervals import Resampled, could_be_best
from edgeuq.bench.results import (
    Choice,
    Estimate,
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
from edgeuq.uncertainty.evidence import CONFIDENCE

# Finding errors goes by AURC, since AUROC cannot compare models that make different errors.
PURPOSES = {"probabilities": "nll", "errors": "aurc", "novel_input": "ood_auroc"}
_SHORTFALLS = {"ood_auroc"}  # higher is better, so the loss is the distance from 1
# A paired test can detect a steady gain that is far too small to matter: under this share of
# the best loss, it counts as none.
_NEGLIGIBLE_GAIN = 0.01
_SAME_COST = 1.1  # times that are this close differ by no more than two runs of one bundle do
_PURPOSES = {"errors": "Finding errors", "novel_input": "Finding novel input"}


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    device: str
    metric: str
    resampled: Resampled
    encoder: str  # candidates that share it do the same work before their heads
    draws: int

    @property
    def loss(self) -> Resampled:
        if self.metric in _SHORTFALLS:
            return Resampled(1 - self.resampled.value, 1 - self.resampled.replicates)
        return self.resampled


def recommend(candidates: Sequence[Candidate]) -> Iterator[Recommendation]:
    """For each device and purpose. Of candidates that cost the same, the earlier is preferred."""
    for device in dict.fromkeys(candidate.device for candidate in candidates):
        for purpose, metric in PURPOSES.items():
            rivals = [each for each in candidates if (each.device, each.metric) == (device, metric)]
            if not rivals or (metric == "aurc" and not any(each.loss.value for each in rivals)):
                continue  # nothing was measured, or there were no errors to find
            best = min(rivals, key=lambda each: each.loss.value)
            margin = _NEGLIGIBLE_GAIN * abs(best.loss.value)  # a density's NLL may be negative
            kept = could_be_best([each.loss for each in rivals], margin)
            chosen = _cheapest([each for each, keep in zip(rivals, kept, strict=True) if keep])
            yield Recommendation(
                purpose=purpose,
                device=device,
                metric=metric,
                compared=len(rivals),
                chosen=chosen.choice,
                best=best.choice,
                softmax_is_enough=chosen.choice.method == BASELINE
                and chosen.choice.measure in (None, "least_confidence", "std"),
            )


def _cheapest(candidates: Sequence[Candidate]) -> Candidate:
    # More draws from the same encoder never cost less, whatever the clock happened to say.
    leanest = [
        candidate
        for candidate in candidates
        if candidate.draws == min(c.draws for c in candidates if c.encoder == candidate.encoder)
    ]
    limit = _SAME_COST * min(candidate.choice.mean_ms for candidate in leanest)
    cheap = [candidate for candidate in leanest if candidate.choice.mean_ms <= limit]
    return min(cheap, key=lambda candidate: candidate.draws)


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
    """How the rows fared under a limit on errors."""

    measure: str
    max_error: float
    deferred: Estimate
    accepted_error: Estimate | None  # None if every row was deferred


@dataclass(frozen=True)
class Pick:
    """The way of scoring that the action is about."""

    run: Run
    method: MethodResult
    deferring: Deferring | None


class _Terms(NamedTuple):
    """A promise and its price, the flags of `score` that make it, and any reason to doubt it."""

    facts: tuple[Fact, Fact]
    flags: list[str]
    caution: str


def picks(results: Results) -> dict[str, Pick]:
    """By device: the choice that finds errors best for its cost. Without labels there is none."""
    if not (results.data and results.data.labelled):
        return {}
    devices = dict.fromkeys(run.device for run in results.runs)
    return {device: _pick(results, device) for device in devices}


def actions(results: Results, paths: Mapping[str, str] | None = None) -> dict[str, Action]:
    """By device. `paths` locates each bundle, where the caller knows it."""
    by_device = picks(results)
    ways = {(each.run.bundle, each.method.name) for each in by_device.values()}
    names_device = len(ways) > 1 or "cpu" not in by_device  # else one command serves them all
    found = {}
    for device, pick in by_device.items():
        flags = ["-b", (paths or {}).get(pick.run.bundle, pick.run.bundle), *pick.method.options]
        flags += ["--device", device] if names_device else []
        found[device] = _action(results, pick, flags)
    return found


def deferring_by(quality: Quality, measure: str | None) -> Deferring | None:
    """None for the measure means the default one."""
    name = measure or next(iter(quality.measures), "")
    figures = quality.measures[name].metrics if name in quality.measures else {}
    if not {"max_error", "accepted"} <= figures.keys():
        return None
    accepted = figures["accepted"]
    deferred = Estimate(1 - accepted.value, 1 - accepted.high, 1 - accepted.low)
    return Deferring(name, figures["max_error"].value, deferred, figures.get("accepted_error"))


def _pick(results: Results, device: str) -> Pick:
    chosen = {r.purpose: r.chosen for r in results.recommendations if r.device == device}
    choice = chosen.get("errors") or chosen.get("probabilities")
    methods = [(run, m) for run in results.runs if run.device == device for m in run.methods]
    named = (
        p for p in methods if choice and (p[0].bundle, p[1].name) == (choice.bundle, choice.name)
    )
    run, method = next(named, methods[0])
    if method.calibrated is None:
        return Pick(run, method, None)
    measures = (choice.measure if choice else None, None)
    offers = (deferring_by(method.calibrated, each) for each in measures)
    # The recommended measure gives way to the default one only for a stricter promise.
    return Pick(run, method, min(filter(None, offers), key=lambda d: d.max_error, default=None))


def _action(results: Results, pick: Pick, flags: list[str]) -> Action:
    judge, quality, settings = JUDGES[pick.run.task], pick.method.calibrated, results.settings
    method = _method_fact(results, pick)
    calibrate = shlex.join(["edgeuq", "calibrate", "DATA", *flags])
    if quality is None:
        note = (
            f"Calibrate it on other labelled rows for {judge.calibration_gives}. Then bench again."
        )
        return Action((method, Fact("Promise", "None until it is calibrated", note)), calibrate)
    if pick.deferring:
        terms = _deferring(pick.deferring, quality, judge, settings)
    elif {"interval_coverage", "interval_width"} <= quality.metrics.keys():
        terms = _covering(quality, settings)
    else:
        asked = f"--max-error {settings.max_error:g}"
        asked = f"--coverage {settings.coverage:g}" if judge.intervals else asked
        note = f"The calibration cannot support `{asked}`. Try more rows, or a looser level."
        return Action((method, Fact("Promise", "None at this level", note)), calibrate)
    command = shlex.join(["edgeuq", "score", "INPUT", *flags, *terms.flags])
    return Action((method, *terms.facts), command, terms.caution)


def _method_fact(results: Results, pick: Pick) -> Fact:
    name = f"Calibrated {pick.method.name}" if pick.method.calibrated else pick.method.name
    if len({run.bundle for run in results.runs}) > 1:
        name += f" from {pick.run.bundle}"
    rivals = sum(len(run.methods) for run in results.runs if run.device == pick.run.device)
    purposes = {each.purpose for each in results.recommendations}
    if rivals == 1 or purposes.isdisjoint(("errors", "probabilities")):
        note = "There was no other method to compare it with."
    else:
        does = "finds errors" if "errors" in purposes else "predicts"
        note = f"Of {rivals} methods, it is the cheapest that {does} about as well as the best."
    if pick.deferring:
        note += f" It ranks rows by {pick.deferring.measure.replace('_', '-')}."
    return Fact("Method", name, note)


def _deferring(found: Deferring, quality: Quality, judge: Judge, settings: Settings) -> _Terms:
    error, deferred = found.accepted_error, written("deferred", found.deferred)
    promise = [f"It holds among the accepted rows, with {CONFIDENCE:.0%} confidence."]
    if error and (right := quality.metrics.get(judge.right_share)):
        # From the figure as it is written, so that the two add up.
        wrong = percent(1 - float(written(judge.right_share, right).value))
        among_accepted = written("accepted_error", error).value
        promise.append(f"Here {among_accepted} of them were wrong, against {wrong} of all rows.")
    promise += [judge.wrong_means] if judge.wrong_means else []
    price = [f"Expect {deferred.low} to {deferred.high} on other rows like these."]
    price += ["A person or a larger model must answer them."] if found.deferred.value else []
    if found.max_error != settings.max_error:
        promise.append(f"The calibration rows cannot support {limit_text(settings.max_error)}.")
        price += ["A looser limit would defer fewer."] if found.deferred.value else []
    facts = (
        Fact("Promise", f"At most {limit_text(found.max_error)} wrong", " ".join(promise)),
        Fact("Deferred", f"{deferred.value} of the rows", " ".join(price)),
    )
    caution = ""
    if error and error.low > found.max_error:
        caution = (
            "These rows break the promise by more than chance explains, so the calibration rows "
            "are probably unlike them. Calibrate on rows like these."
        )
    is_default = found.measure == next(iter(quality.measures), "")
    measure = [] if is_default else ["--measure", found.measure.replace("_", "-")]
    return _Terms(facts, [*measure, "--max-error", str(found.max_error)], caution)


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
            limit_text(settings.coverage)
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


@dataclass(frozen=True)
class Advice:
    purpose: str
    verdict: str
    reason: str
    command: str


def advise(results: Results, recommendation: Recommendation, path: str | None = None) -> Advice:
    """A recommendation in words. `path` locates the chosen bundle, where the caller knows it."""
    chosen, best = recommendation.chosen, recommendation.best
    metric = metric_title(recommendation.metric)
    figure, best_figure = (written(recommendation.metric, c.figure).value for c in (chosen, best))
    reason = f"{metric} {figure} at {milliseconds(chosen.mean_ms)} ms a row"
    verdict = f"Use {_choice_name(results, chosen)}."
    if recommendation.softmax_is_enough and recommendation.compared > 1:
        name = _choice_name(results, replace(chosen, measure=None))
        verdict = f"{name[0].upper()}{name[1:]} is enough."
    if recommendation.compared == 1:
        reason += ". There was no other choice to compare it with."
    elif figure == best_figure:
        reason += f". None of the {recommendation.compared} choices does better."
    else:
        reason += (
            f". A paired test cannot tell it from the best of {recommendation.compared} choices, "
            f"{best_figure} for {_choice_name(results, best)}."
        )
    words = ["-b", path or chosen.bundle, *chosen.options, "--device", recommendation.device]
    purpose = _PURPOSES.get(recommendation.purpose, recommendation.purpose)
    if recommendation.purpose == "probabilities":
        purpose = JUDGES[results.runs[0].task].nll_judges
    return Advice(
        purpose,
        verdict,
        reason,
        f"edgeuq score INPUT {shlex.join(words)}",
    )


def _choice_name(results: Results, choice: Choice) -> str:
    name = f"calibrated {choice.name}" if choice.calibrated else choice.name
    name = f"raw {name}" if "--raw" in choice.options else name
    if choice.measure:
        name += f" with {choice.measure.replace('_', '-')}"
    several = len({run.bundle for run in results.runs}) > 1
    return f"{name} from {choice.bundle}" if several else name


def next_steps(results: Results) -> Iterator[str]:
    """What was not compared, and how to add it."""
    methods = [method for run in results.runs for method in run.methods]
    if not (results.data and results.data.labelled):
        yield "To measure the quality of the predictions, give a data file with labels."
    picked = [each.method.raw for each in picks(results).values() if each.method.calibrated]
    if picked and all(raw and "novelty" in raw.measures for raw in picked):
        yield "To defer unfamiliar rows too, add `--max-novelty 0.99` to `edgeuq score`."
    if results.ood and not any(m.raw and "novelty" in m.raw.measures for m in methods):
        yield "`edgeuq fit novelty` adds a measure that is made for finding novel input."
    elif results.recommendations and not results.ood:
        yield "To compare ways of finding novel input, add `--ood FILE` to `edgeuq bench`."
