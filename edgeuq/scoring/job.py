"""A job's options, which open the same request in this process or on any worker."""

from dataclasses import dataclass

from edgeuq.bundle import Bundle
from edgeuq.runtime.opening import open_engine
from edgeuq.runtime.request import Request
from edgeuq.uncertainty.samplers import Sampling


@dataclass(frozen=True, kw_only=True)
class Job:
    sampling: Sampling
    early_exit: bool
    measure: str | None
    raw: bool
    coverage: float | None
    keep_top: bool
    max_error: float | None
    skip_bad_rows: bool
    device: str
    threads: int | None
    max_batch_tokens: int | None

    def open(self, bundle: Bundle) -> Request:
        return Request(
            open_engine(bundle, self.device, self.threads, self.max_batch_tokens, self.early_exit),
            self.sampling,
            self.measure,
            raw=self.raw,
            coverage=self.coverage,
            max_error=self.max_error,
            keep_top=self.keep_top,
        )
