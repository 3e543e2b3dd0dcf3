"""Trying the variants that could pay, and choosing among them without a label."""

import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bench.choice import Offer, choose, is_affordable
from edgeuq.bench.latency import answer, timing_sample
from edgeuq.building.prices import PRICES, Yardstick
from edgeuq.building.workshop import Recipe, Workshop
from edgeuq.bundle import Bundle, Manifest
from edgeuq.errors import DeviceError, EdgeuqError, OptionError, first_line, holding_warnings
from edgeuq.fit.exits.pipeline import why_no_exits
from edgeuq.runtime.devices.status import devices
from edgeuq.runtime.early_exit import STAGED_METHODS
from edgeuq.runtime.inputs import read_truth
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.spelling import option
from edgeuq.tables import Rows
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.scores import Scores

_SHRINKS = (6.0, 2.5)  # the second, where the first fails or defers too much
_AGREEMENT = 0.98
# Of the model's own time for a row. Under these, what lies around the model would hide the gain.
_LEAST_MS_FOR_INT8, _LEAST_MS_TO_TRAIN = 0.15, 0.8
_TIMED_ROWS, _ROUNDS, _SECONDS = 200, 3, 1.0


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    method: str
    bundle: Bundle
    price: float = 0.0
    device: str = "cpu"  # the fastest for it
    milliseconds: float = 0.0


@dataclass
class Search:
    workshop: Workshop
    options: ScoreOptions
    method: str | None  # the only one to try, if it was named
    loading: LoadOptions
    candidates: list[Candidate] = field(default_factory=list)  # the first is the original
    left_out: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._rows, self._devices = timing_sample(self.workshop.unlabelled), [self.loading.device]
        if self.loading.device == "auto":
            self._devices = [each.name for each in devices() if each.problem is None]

    def begin(self) -> Candidate:
        """With the original model, which the others are compared with."""
        manifest, recipe = self.workshop.original.manifest, Recipe()
        method = self.method or ("ensemble" if "members" in manifest.source else "softmax")
        if self.options.max_width is not None and not self.method and not _has_own_widths(manifest):
            can_fit = self.workshop.train and self.workshop.train.labels and not manifest.targets
            method = (
                "gaussian" if can_fit and manifest.encoders[0].views else list(manifest.heads)[-1]
            )
        if method not in manifest.heads and method in manifest.task.fittable:
            recipe = Recipe(head=method)
        original = Candidate(recipe, method, self.workshop.bundle(recipe))
        self._yardstick = Yardstick(
            self._scores(original, self._rows),
            self.options,
            len(self.workshop.unlabelled),
            self._noise(original),
        )
        self._add(recipe, original.bundle, first=method)
        return self.candidates[0]

    def adopt(self, candidate: Candidate, device: str) -> None:
        """In place of a search. It is timed on that device, or on the CPU if that is not here."""
        self.candidates = [candidate]
        if self.loading.device == "auto":
            self._devices = [n for n in self._devices if n == device] or self._devices[:1]

    def try_variants(self) -> None:
        """Each step starts from the smallest model so far that is still affordable."""
        base = self.candidates[0].recipe
        if (
            self._model_ms(base) < _LEAST_MS_FOR_INT8
            or not self.workshop.original.manifest.encoders[0].views
        ):
            self.left_out.append(
                "int8, shrinking and early exit: this model is too small to gain, or has no layers."
            )
            return
        base = self._try(replace(base, precision="int8")) or base
        if self.workshop.train is None:
            self.left_out.append(f"Shrinking and early exit: they need {option('--train')}.")
        elif self._model_ms(base) < _LEAST_MS_TO_TRAIN:
            self.left_out.append("Shrinking and early exit: a row is too quick for them to gain.")
        else:
            shrunk = (self._try(replace(base, shrink=factor)) for factor in _SHRINKS)
            base = next(filter(None, shrunk), base)
            if self._model_ms(base) < _LEAST_MS_TO_TRAIN:
                self.left_out.append("Early exit: a row is now too quick for it to gain.")
            elif why := why_no_exits(self.workshop.original.manifest):
                self.left_out.append(f"Early exit: this model {why[0]}.")
            elif self.candidates[0].method in STAGED_METHODS:
                self._try(replace(base, agreement=_AGREEMENT))

    def choose(self) -> Candidate:
        """It times each candidate on every device here."""
        timed = [
            (at, plan) for at, each in enumerate(self.candidates) for plan in self._plans(each)
        ]
        self.workshop.step("Timing", "each variant on each device", None)
        times = _row_milliseconds([plan for _, plan in timed], self._rows)
        for at, each in enumerate(self.candidates):
            own = [
                (str(p.engine.device), ms)
                for (of, p), ms in zip(timed, times, strict=True)
                if of == at
            ]
            device, ms = own[choose([Offer(0, ms) for _, ms in own], 0)]
            self.candidates[at] = replace(each, device=device, milliseconds=ms)
        offers = [Offer(each.price, each.milliseconds) for each in self.candidates]
        return self.candidates[choose(offers, offers[0].price)]

    def _try(self, recipe: Recipe) -> Recipe | None:
        """Gives it back if it is affordable."""
        try:
            added = self._add(recipe, self.workshop.bundle(recipe), self.candidates[0].method)
        except Exception as error:  # another variant will do
            cause = error if isinstance(error, EdgeuqError) else f"{first_line(error)}."
            self.left_out.append(f"{recipe.name}: {cause}")
            return None
        return (
            recipe
            if any(is_affordable(each.price, self.candidates[0].price) for each in added)
            else None
        )

    def _add(self, recipe: Recipe, bundle: Bundle, first: str) -> list[Candidate]:
        methods = [first]
        if not (self.method or recipe.head or self.options.max_width is not None):
            methods += [name for name in bundle.manifest.heads if name != first]
        added = []
        for method in methods:
            with (
                suppress(OptionError) if method != first else nullcontext()
            ):  # it lacks the measure
                scores = self._scores(candidate := Candidate(recipe, method, bundle), self._rows)
                price = PRICES[bundle.manifest.task.name](scores, self._yardstick)
                added.append(replace(candidate, price=price))
        self.candidates += added
        return added

    def _plans(self, candidate: Candidate) -> Iterator[ScorePlan]:
        for name in self._devices:
            with suppress(DeviceError) if len(self._devices) > 1 else nullcontext():
                yield self._plan(candidate, name)

    def _plan(self, candidate: Candidate, device: str) -> ScorePlan:
        loading = self.loading._replace(device=device, early_exit=bool(candidate.recipe.agreement))
        sampling = replace(self.options.sampling, method=candidate.method, early_exit=False)
        is_fitted_later = (
            self.options.measure in ("novelty", "hybrid")
            or candidate.bundle.manifest.task.why_not_defer
        )
        options = ScoreOptions(
            sampling, None if is_fitted_later else self.options.measure, raw=True
        )
        return make_plan(open_engine(candidate.bundle, loading), options)

    def _scores(self, candidate: Candidate, rows: Rows) -> Scores:
        self.workshop.step(candidate.recipe.name, f"Scoring with {candidate.method}", None)
        with holding_warnings(), rows.naming_bad_rows():
            return self._plan(candidate, self.loading.device).score(rows.inputs)

    def _noise(self, original: Candidate) -> Array | None:
        """Training rows flatter the model, and so make the comparison strict."""
        manifest, train = original.bundle.manifest, self.workshop.train
        if not (manifest.task.why_not_defer and train and train.labels):
            return None
        rows = timing_sample(train)
        errors = self._scores(original, rows).prediction - read_truth(rows, manifest)
        return np.asarray(np.sqrt(np.square(errors).mean(axis=0)))

    def _model_ms(self, recipe: Recipe) -> float:
        candidate = next(each for each in self.candidates if each.recipe == recipe)
        plan = self._plan(candidate, self.loading.device)
        engine, times = plan.engine, []
        for row in self._rows.take(np.arange(min(len(self._rows), 20))).pieces(1):
            ((at, tokens),) = engine.batches(prepared := engine.prepare(row.inputs), ())
            feed, start = engine.feed(prepared, at, tokens), time.perf_counter()
            engine.sample(engine.encode(feed), plan.method, tokens, 1)
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))


def _has_own_widths(manifest: Manifest) -> bool:
    return manifest.heads["softmax"].output.kind != "value" or "members" in manifest.source


def _row_milliseconds(plans: Sequence[ScorePlan], sample: Rows) -> list[float]:
    """The mean over rows of each one's best time, which a busy moment does not move."""

    def seconds(plan: ScorePlan, row: Rows) -> float:
        start = time.perf_counter()
        answer(plan, row)
        return time.perf_counter() - start

    rows = list(sample.take(np.arange(min(len(sample), _TIMED_ROWS))).pieces(1))
    rows = rows[: max(int(_SECONDS / min(seconds(plans[0], row) for row in rows[:3])), 10)]
    rounds = [[[seconds(plan, row) for row in rows] for plan in plans] for _ in range(_ROUNDS)]
    times: list[float] = (1000 * np.min(rounds, axis=0).mean(axis=1)).tolist()
    return times
