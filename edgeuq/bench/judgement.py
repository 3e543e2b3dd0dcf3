"""What a task makes of a plan's outcomes."""

from dataclasses import dataclass, field

from edgeuq.bench.intervals import Resampled
from edgeuq.bench.results import Quality


@dataclass(frozen=True)
class Judgement:
    quality: Quality
    # For paired tests: by metric, and by measure where the metric judges one.
    resampled: dict[tuple[str, str | None], Resampled] = field(default_factory=dict)
