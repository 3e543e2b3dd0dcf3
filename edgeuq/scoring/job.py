"""A job's options, which open the same plan in this process or on any worker."""

from dataclasses import dataclass, field, replace

from edgeuq.bundle import Bundle
from edgeuq.runtime.engine.opening import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.spelling import spells_flags
from edgeuq.uncertainty.options import ScoreOptions


@dataclass(frozen=True)
class Job:
    loading: LoadOptions
    options: ScoreOptions
    skip_bad_rows: bool
    as_flags: bool = field(default_factory=spells_flags)  # as the caller's messages do

    def open(self, bundle: Bundle) -> ScorePlan:
        return make_plan(open_engine(bundle, self.loading), self.options)

    def on(self, device: str, threads: int) -> "Job":
        return replace(self, loading=self.loading._replace(device=device, threads=threads))
