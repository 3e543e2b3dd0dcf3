"""One way of scoring: options that are checked against the bundle once, for any number of rows."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from edgeuq.bundle import TextSettings
from edgeuq.errors import EdgeuqWarning
from edgeuq.runtime.engine import Engine
from edgeuq.uncertainty.kinds import OUTPUT_KINDS, choose_measure, measures_of
from edgeuq.uncertainty.samplers import Sampling
from edgeuq.uncertainty.scores import Scores
from edgeuq.uncertainty.summary import Draws


class Request:
    def __init__(self, engine: Engine, sampling: Sampling, measure: str | None = None) -> None:
        manifest = engine.bundle.manifest
        self.engine = engine
        self.method = engine.method(sampling)
        self.measure = choose_measure(self.method.sampling.method, manifest.heads, measure)
        self.measures = measures_of(self.method.head)
        self._labels = np.array(manifest.labels, dtype=np.str_)
        self._kind = OUTPUT_KINDS[self.method.head.output.kind]

    def score(self, inputs: Any, on_progress: Callable[[int], None] | None = None) -> Scores:
        prepared = self.engine.prepare(inputs)
        return self.summarise(self.engine.draw(prepared, (self.method,), (), on_progress)[0])

    def no_scores(self) -> Scores:
        """The fields of a result, with no rows."""
        samples = np.zeros((0, 1, self.method.head.output.width), np.float32)
        return self.summarise(Draws(samples, samples[:, 0]))

    def summarise(self, draws: Draws) -> Scores:
        summary = self._kind(draws, self.method.head.output, self._labels)
        return Scores(summary, self.measures, self.measure)


def warn_of_truncation(engine: Engine, truncated: int, rows: int) -> None:
    settings = engine.bundle.manifest.preprocess
    if truncated and isinstance(settings, TextSettings):
        warnings.warn(
            f"{truncated:,} of {rows:,} texts were cut to the model's limit of "
            f"{settings.max_tokens:,} tokens.",
            EdgeuqWarning,
            stacklevel=3,
        )
