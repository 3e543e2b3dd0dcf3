"""All that a build does with the labels: testing the limits, and describing the variants."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from edgeuq.bench.choice import is_affordable
from edgeuq.building.results import BuiltVariant
from edgeuq.building.search import Candidate, Search
from edgeuq.building.workshop import Recipe
from edgeuq.bundle import Bundle, open_bundle
from edgeuq.calibration import CalibratedMethod
from edgeuq.calibration.pipeline import carry_out
from edgeuq.calibration.request import make_request
from edgeuq.errors import EdgeuqError, OptionError, holding_warnings
from edgeuq.runtime.inputs import GivenGroups, GivenRows
from edgeuq.runtime.policy import needs_novelty, rules_for
from edgeuq.runtime.promise import expected_deferral
from edgeuq.tables import ReadOptions
from edgeuq.uncertainty.evidence import RISK

_FALLBACK_RISK = 0.2 * RISK  # for the original's test, should the chosen variant fail its own
_SAMPLING = ("k", "seed", "dropout_rate", "calibrator", "sets", "per_class")


@dataclass
class LimitTests:
    search: Search
    asked: Mapping[str, Any]
    labelled: GivenRows
    groups: GivenGroups
    reading: ReadOptions
    notes: list[str] = field(default_factory=list)  # the warnings of the last calibration
    _copies: dict[Recipe, Bundle] = field(default_factory=dict)
    _fits: dict[tuple[Recipe, str], CalibratedMethod] = field(default_factory=dict)

    def check_original(self, original: Candidate) -> None:
        """Before the long work. It can only stop a build, so it spends none of the risk."""
        bundle = self._calibrated(original)
        try:
            with holding_warnings():
                rules_for(bundle, self._without_novelty(original))
        except OptionError as error:
            raise OptionError(" ".join(["Nothing was stored.", *self.notes, str(error)])) from error

    def first_that_holds(self, chosen: Candidate, has_fallback: bool) -> tuple[Candidate, Bundle]:
        """With its bundle, which has the policy. The risks of the two tests add up."""
        original = self.search.candidates[0]
        if chosen is original or not has_fallback:
            return chosen, self._tested(chosen, RISK)
        try:
            return chosen, self._tested(chosen, RISK - _FALLBACK_RISK)
        except OptionError as error:
            self.search.left_out.append(
                f"{chosen.recipe.name}: the labelled rows do not support it."
            )
            with suppress(OptionError):
                return original, self._tested(original, _FALLBACK_RISK)
            raise OptionError(
                f"{error} That is for {chosen.recipe.name}, which it chose."
            ) from error

    def _tested(self, candidate: Candidate, risk: float) -> Bundle:
        workshop, bundle = self.search.workshop, candidate.bundle
        try:
            bundle = workshop.with_novelty(candidate.recipe)
        except EdgeuqError as error:
            if needs_novelty(self.asked):
                raise
            if (reason := f"Novelty: {error}") not in self.search.left_out:
                self.search.left_out.append(reason)
        return self._calibrate(candidate, bundle, self.asked, "tested", risk)

    def describe(self, candidate: Candidate, chosen: Candidate, final: Bundle) -> BuiltVariant:
        deferred, is_chosen = None, candidate is chosen
        bundle = final if is_chosen else self._calibrated(candidate)
        with suppress(OptionError), holding_warnings():
            asked = {} if is_chosen else self._without_novelty(candidate)
            deferred = expected_deferral(rules_for(bundle, asked))
        metric, figure = next(iter(self._fits[candidate.recipe, candidate.method].after.items()))
        return BuiltVariant(
            name=candidate.recipe.name,
            method=candidate.method,
            device=candidate.device,
            milliseconds=candidate.milliseconds,
            size=sum(each.size for each in candidate.bundle.manifest.files.values()),
            metric=metric,
            figure=figure,
            deferred=deferred,
            is_affordable=is_affordable(candidate.price, self.search.candidates[0].price),
            is_chosen=is_chosen,
        )

    def _without_novelty(self, candidate: Candidate) -> dict[str, Any]:
        """Which only the chosen variant is given."""
        left_out = ("max_novelty", "measure") if needs_novelty(self.asked) else ()
        asked = {name: each for name, each in self.asked.items() if name not in left_out}
        return asked | _way_of(candidate)

    def _calibrated(self, candidate: Candidate) -> Bundle:
        """A copy, with all its methods and no policy."""
        if candidate.recipe not in self._copies:
            asked = {n: self.asked[n] for n in _SAMPLING if n in self.asked}
            name = f"calibrated-{len(self._copies)}"
            self._copies[candidate.recipe] = self._calibrate(
                candidate, candidate.bundle, asked, name, RISK
            )
        return self._copies[candidate.recipe]

    def _calibrate(
        self,
        candidate: Candidate,
        bundle: Bundle,
        asked: Mapping[str, Any],
        name: str,
        risk: float,
    ) -> Bundle:
        workshop = self.search.workshop
        output = workshop.folder / name
        request = make_request(
            bundle.manifest, {**asked, **_way_of(candidate), "reading": self.reading}
        )
        show = partial(workshop.step, candidate.recipe.name)
        given = self.groups, output, True, self.reading, self.search.loading
        with holding_warnings() as self.notes:
            opened = open_bundle(bundle.folder)
            fits = carry_out(
                replace(request, methods=()), self.labelled, opened, *given, show, risk
            )
        self._fits |= {(candidate.recipe, fit.method): fit for fit in fits}
        return open_bundle(output)


def _way_of(candidate: Candidate) -> dict[str, Any]:
    return {"method": candidate.method, "early_exit": bool(candidate.recipe.agreement)}
