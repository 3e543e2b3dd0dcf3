"""One way of scoring: options that are checked against the bundle once, for any number of rows."""

import warnings
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np

from edgeuq.bundle import TextSettings
from edgeuq.errors import EdgeuqError, EdgeuqWarning
from edgeuq.runtime import fits
from edgeuq.runtime.encoded import draw
from edgeuq.runtime.engine import Engine
from edgeuq.runtime.staged import EXIT, refuse_deep_measure
from edgeuq.uncertainty.calibration import Calibration
from edgeuq.uncertainty.kinds import OUTPUT_KINDS, choose_measure, measures_of
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws


class Request:
    def __init__(
        self,
        engine: Engine,
        sampling: Sampling,
        measure: str | None = None,
        *,
        raw: bool = False,
        coverage: float | None = None,
        max_error: float | None = None,
        keep_top: bool = False,
    ) -> None:
        _check_decisions(raw, coverage, max_error, keep_top)
        if sampling.masks != "stratified" and not raw:
            raise EdgeuqError("Calibrations are for stratified masks only. Add raw=True.")
        bundle, manifest = engine.bundle, engine.bundle.manifest
        self.engine = engine
        self.method = engine.method(sampling)
        self._name = self.method.sampling.method
        self._labels = np.array(manifest.labels, dtype=np.str_)
        self._kind = OUTPUT_KINDS[self.method.head.output.kind]

        if max_error is not None and not manifest.labels:
            raise EdgeuqError(
                "--max-error bounds a share of wrong labels, and this model predicts a number. "
                "Use --coverage, and defer the rows whose interval is too wide."
            )
        decides = coverage is not None or max_error is not None
        fit = None if raw else self._find_calibration(required=decides)
        self.calibrated = fit is not None
        self._calibrator = fit.calibrator if fit and fit.calibrator.size else None

        if engine.early_exit:
            refuse_deep_measure(measure)
        self._novelty = None if engine.early_exit else fits.read_novelty(bundle)
        fitted = self._novelty.measures(self._name) if self._novelty else ()
        self._own_measures = measures_of(self.method.head, self._calibrator is not None)
        self.measures = (*self._own_measures, *fitted)
        self.measure = choose_measure(self._name, manifest.heads, measure, self.measures)
        self.views = tuple(self._novelty.views) if self._novelty else (EXIT,) * engine.early_exit

        self._sets = None
        if fit and coverage is not None:
            self._sets = fit.conformal_limits(coverage, len(manifest.labels)), fit.sets, keep_top
        self._deferral = self._find_deferral(fit, max_error) if fit and max_error else None

    def score(self, inputs: Any, on_progress: Callable[[int], None] | None = None) -> Scores:
        return self.summarise(draw(self.engine, inputs, (self.method,), self.views, on_progress)[0])

    def no_scores(self) -> Scores:
        """The fields of a result, with no rows."""
        samples = np.zeros((0, 1, self.method.head.output.width), np.float32)
        fitted = self._novelty.views if self._novelty else {}
        views = {name: np.zeros((0, len(clusters.mean))) for name, clusters in fitted.items()}
        return self.summarise(Draws(samples, samples[:, 0], views | {EXIT: np.zeros(0, int)}))

    def summarise(self, draws: Draws) -> Scores:
        summary = self._kind(draws, self.method.head.output, self._labels, self._calibrator)
        added = (
            self._novelty.fields(self._name, summary, self._own_measures) if self._novelty else {}
        )
        if self._sets:
            added |= summary.covering(*self._sets)
        if self._deferral:
            measure, threshold = self._deferral
            uncertainty = added[measure] if measure in added else getattr(summary, measure)
            added["defer"] = uncertainty > threshold
        if self.engine.early_exit:
            added[EXIT] = draws.views[EXIT]
        return Scores(summary, self.measures, self.measure, added, self.calibrated)

    def _find_calibration(self, required: bool) -> Calibration | None:
        bundle, sampling = self.engine.bundle, self.method.sampling
        fit = fits.read_calibration(bundle, sampling)
        if fit is None and (required or fits.parts_of(bundle, fits.CALIBRATION)):
            lack = f"{bundle.name} is not calibrated for these sampling options"
            remedy = f"Calibrate it with: {fits.calibrate_command(bundle, sampling)}"
            if required:
                raise EdgeuqError(f"{lack}, which --coverage and --max-error need. {remedy}")
            warnings.warn(f"{lack}, so the results are raw. {remedy}", EdgeuqWarning, stacklevel=5)
        return fit

    def _find_deferral(self, fit: Calibration, max_error: float) -> tuple[str, float]:
        bundle, measure = self.engine.bundle, self.measure
        stale = measure not in self._own_measures and fit.novelty_file != fits.novelty_file(bundle)
        if measure is None or measure not in fit.measures or stale:
            command = fits.calibrate_command(bundle, self.method.sampling)
            raise EdgeuqError(
                f"The stored calibration has no thresholds for {measure} as it is now fitted. "
                f"On rows that `fit novelty` did not see, run: {command}"
            )
        return measure, fit.deferral_threshold(measure, max_error)


def _check_decisions(
    raw: bool, coverage: float | None, max_error: float | None, keep_top: bool
) -> None:
    for flag, level in (("--coverage", coverage), ("--max-error", max_error)):
        if level is not None and not (isinstance(level, Real) and 0 < level < 1):
            raise EdgeuqError(f"{flag} must lie above 0 and below 1, not {level!r}.")
        if level is not None and raw:
            raise EdgeuqError(f"{flag} needs the calibration that --raw turns off. Drop one.")
    if keep_top and coverage is None:
        raise EdgeuqError("--keep-top changes the sets that --coverage gives. Add --coverage.")


def warn_of_truncation(engine: Engine, truncated: int, rows: int) -> None:
    settings = engine.bundle.manifest.preprocess
    if truncated and isinstance(settings, TextSettings):
        warnings.warn(
            f"{truncated:,} of {rows:,} texts were cut to the model's limit of "
            f"{settings.max_tokens:,} tokens.",
            EdgeuqWarning,
            stacklevel=3,
        )
