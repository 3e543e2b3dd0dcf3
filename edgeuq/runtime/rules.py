"""From draws to results, by one way of scoring."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from edgeuq.arrays import Array
from edgeuq.backports import cached_property
from edgeuq.bundle import Bundle, Head
from edgeuq.uncertainty.conformal import Cover
from edgeuq.uncertainty.exits import DISSENT, EXIT, ExitScales
from edgeuq.uncertainty.limits import Deferral
from edgeuq.uncertainty.novelty import Novelty
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import ResultShape, Scores
from edgeuq.uncertainty.summary import Draws, Summary


@dataclass(frozen=True, kw_only=True, eq=False)
class ResultRules:
    """How draws become results. It needs no session, so a monitor can go by it."""

    bundle: Bundle
    options: ScoreOptions
    sampling: Sampling  # with the method's stored name, and whether rows may leave early
    head: Head
    kind: type[Summary]
    kind_of_one_row: type[Summary]
    labels: Array
    calibrated: bool
    calibrator: Array | None
    raw_information: bool
    keeps_prediction: bool
    exit_scales: ExitScales | None
    novelty: Novelty | None
    novelty_file: str  # of that fit, as a calibration names it
    novelty_share: float  # of `hybrid`
    views: tuple[str, ...]
    measures: tuple[str, ...]  # the default comes first
    measure: str | None  # the one that fills `uncertainty`
    cover: Cover | None
    deferral: Deferral | None
    stamp: Mapping[str, str]  # `version` and `policy`

    @property
    def origin(self) -> Mapping[str, str]:
        """What results carry of the stamp. Those of a log carry it all."""
        return self.stamp if self.bundle.manifest.policy else {}

    def summarise(
        self, draws: Draws, errors: Mapping[int, str] | None = None, positions: Array | None = None
    ) -> Scores:
        deferral = self.deferral
        if self.exit_scales:
            draws = self.exit_scales.apply(draws)
        summary = self.summary_of(draws)
        added = {}
        if self.novelty:
            added = self.novelty.fields(
                self.sampling.method, summary, self.measures, self.novelty_share
            )
        if self.cover:
            added |= summary.covering(self.cover)
        if deferral:
            uncertainty = None
            if (name := self.measure) and deferral.uncertain_above is not None:
                uncertainty = added[name] if name in added else getattr(summary, name)
            added |= deferral.fields(summary, added.get("novelty"), uncertainty)
        if self.sampling.early_exit:
            added[EXIT] = draws.views[EXIT]
        return Scores(summary, added, self.shape, errors, positions)

    def summary_of(self, draws: Draws) -> Summary:
        return (self.kind_of_one_row if len(draws.samples) == 1 else self.kind)(
            draws,
            self.head.output,
            self.labels,
            self.calibrator,
            self.raw_information,
            self.keeps_prediction,
        )

    @cached_property
    def shape(self) -> ResultShape:
        top = self.options.top_classes
        return ResultShape(self.measures, self.measure, self.calibrated, top, self.origin)

    def no_scores(self) -> Scores:
        """The fields of a result, with no rows."""
        return self.summarise(self.no_draws())

    def no_draws(self) -> Draws:
        samples = np.zeros((0, 1, self.head.output.width), np.float32)
        widths = self.novelty.reads if self.novelty else {}
        views = {name: np.zeros((0, width)) for name, width in widths.items()}
        return Draws(samples, samples[:, 0], views | {EXIT: np.zeros(0, int), DISSENT: np.zeros(0)})
