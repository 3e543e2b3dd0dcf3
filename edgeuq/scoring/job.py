"""A job's options, which open the same plan in this process or on any worker."""

from dataclasses import dataclass, replace

from edgeuq.bundle import Bundle
from edgeuq.runtime.opening import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.uncertainty.options import ScoreOptions


@dataclass(frozen=True)
class Job:
    loading: LoadOptions
    options: ScoreOptions
    skip_bad_rows: bool

    def open(self, bundle: Bundle) -> ScorePlan:
        return make_plan(open_engine(bundle, self.loading), self.options)

    def on(self, device: str, threads: int) -> "Job":
        return replace(self, loading=self.loading._replace(device=device, threads=threads))
