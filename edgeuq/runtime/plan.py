"""One way of scoring: options that are checked against the bundle once, for any number of rows."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.bundle import Bundle, Head
from edgeuq.errors import EdgeuqWarning, OptionError
from edgeuq.runtime import fitted_parts
from edgeuq.runtime.encoded import OnRows, draw
from edgeuq.runtime.engine.running import Engine, Method
from edgeuq.runtime.engine.staged import EXIT, refuse_deep_measure
from edgeuq.spelling import option
from edgeuq.tasks import OUTPUT_KINDS
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws, Summary

_SAMPLE_VALUES = 2**21  # held at once, however large K and the number of classes are


@dataclass(frozen=True, kw_only=True, eq=False)
class ScorePlan:
    """All that scoring reads. `pack` writes the same plan as a graph."""

    options: ScoreOptions
    engine: Engine
    method: Method
    kind: type[Summary]
    labels: Array
    calibrated: bool
    calibrator: Array | None
    novelty: Novelty | None
    views: tuple[str, ...]
    measures: tuple[str, ...]  # the default comes first
    measure: str | None  # the one that fills `uncertainty`
    cover: Cover | None
    defer_above: float | None  # a value of that measure

    @property
    def bundle(self) -> Bundle:
        return self.engine.bundle

    def score(self, inputs: Any, on_progress: OnRows = None) -> Scores:
        return self.summarise(draw(self.engine, inputs, (self.method,), self.views, on_progress)[0])

    def draw(self, inputs: Any, on_progress: OnRows = None) -> Draws:
        return draw(self.engine, inputs, (self.method,), self.views, on_progress)[0]

    def summarise(
        self, draws: Draws, errors: Mapping[int, str] | None = None, positions: Array | None = None
    ) -> Scores:
        summary = self.kind(draws, self.method.head.output, self.labels, self.calibrator)
        added = {}
        if self.novelty:
            added = self.novelty.fields(self.method.sampling.method, summary, self.measures)
        if self.cover:
            added |= summary.covering(self.cover)
        if self.measure and self.defer_above is not None:
            name = self.measure
            uncertainty = added[name] if name in added else getattr(summary, name)
            added["defer"] = uncertainty > self.defer_above
        if self.engine.early_exit:
            added[EXIT] = draws.views[EXIT]
        return Scores(
            summary,
            self.measures,
            self.measure,
            added,
            self.calibrated,
            errors=errors,
            positions=positions,
        )

    def no_scores(self) -> Scores:
        """The fields of a result, with no rows."""
        return self.summarise(self.no_draws())

    def no_draws(self) -> Draws:
        samples = np.zeros((0, 1, self.method.head.output.width), np.float32)
        fitted = self.novelty.views if self.novelty else {}
        views = {name: np.zeros((0, len(clusters.mean))) for name, clusters in fitted.items()}
        return Draws(samples, samples[:, 0], views | {EXIT: np.zeros(0, int)})


def make_plan(engine: Engine, options: ScoreOptions) -> ScorePlan:
    bundle, manifest = engine.bundle, engine.bundle.manifest
    method = engine.method(options.sampling)
    name = method.sampling.method
    if options.max_error is not None and (reason := manifest.task.why_not_defer):
        raise OptionError(reason)
    fit = None if options.raw else _find_calibration(bundle, method.sampling, options.decides)
    calibrator = fit.calibrator if fit and fit.calibrator.size else None
    if engine.early_exit:
        refuse_deep_measure(options.measure)
    novelty = None if engine.early_exit else fitted_parts.read_novelty(bundle)
    own_measures = method.head.measures(calibrator is not None)
    measures = (*own_measures, *(novelty.measures(name) if novelty else ()))
    measure = _choose_measure(name, manifest.heads, options.measure, measures)
    cover = manifest.task.cover(fit, options, manifest.labels) if fit else None
    defer_above = None
    if fit and options.max_error is not None:
        stale = measure not in own_measures and fit.novelty_file != fitted_parts.novelty_file(
            bundle
        )
        if measure is None or measure not in fit.measures or stale:
            command = fitted_parts.calibrate_command(bundle, method.sampling)
            raise OptionError(
                f"The stored calibration has no thresholds for {measure} as it is now fitted. "
                f"On rows that `fit novelty` did not see, run: {command}"
            )
        defer_above = fit.deferral_threshold(measure, options.max_error)
    return ScorePlan(
        options=options,
        engine=engine,
        method=method,
        kind=OUTPUT_KINDS[method.head.output.kind],
        labels=np.array(manifest.labels, dtype=np.str_),
        calibrated=fit is not None,
        calibrator=calibrator,
        novelty=novelty,
        views=tuple(novelty.views) if novelty else (EXIT,) * engine.early_exit,
        measures=measures,
        measure=measure,
        cover=cover,
        defer_above=defer_above,
    )


def rows_at_once(*plans: ScorePlan) -> int:
    """How many rows' samples may be held together."""
    values = sum(each.method.draws * each.method.head.output.width for each in plans)
    return max(1, _SAMPLE_VALUES // values)


def _find_calibration(bundle: Bundle, sampling: Sampling, required: bool) -> Calibration | None:
    fit = fitted_parts.read_calibration(bundle, sampling)
    if fit is None and (required or fitted_parts.parts_of(bundle, fitted_parts.CALIBRATION)):
        lack = f"{bundle.name} is not calibrated for these sampling options"
        remedy = f"Calibrate it with: {fitted_parts.calibrate_command(bundle, sampling)}"
        if required:
            raise OptionError(
                f"{lack}, which {option('--coverage')} and {option('--max-error')} need. {remedy}"
            )
        warnings.warn(f"{lack}, so the results are raw. {remedy}", EdgeuqWarning, stacklevel=5)
    return fit


def _choose_measure(
    method: str, heads: dict[str, Head], measure: str | None, supported: tuple[str, ...]
) -> str | None:
    """The field that fills `uncertainty`; None where the method has no measure at all."""
    if measure is None:
        return supported[0] if supported else None
    field = measure.replace("-", "_")
    if field in supported:
        return field
    others = [name for name, head in heads.items() if field in head.measures()]
    choices = ", ".join(name.replace("_", "-") for name in supported) or "none"
    remedy = f" For {measure}, add --method {others[0]}." if others else ""
    if field in heads[method].measures(calibrated=True):
        remedy = " It comes with a calibration, from: edgeuq calibrate DATA"
    if field == "novelty" or (field == "hybrid" and heads[method].measures()):
        remedy = " Add it with: edgeuq fit novelty TRAIN"
    raise OptionError(f"The method {method} has no measure {measure!r}. It has: {choices}.{remedy}")
