"""A job's options, which open the same plan in this process or on any worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan
from edgeuq.runtime.policy import OPTIONS, Asked, asked_among, exits_early, plan_for
from edgeuq.spelling import spells_flags

_LOADING = ("device", "threads", "max_batch_tokens")


@dataclass(frozen=True)
class Job:
    """It meets a policy only as it opens a bundle, so a server takes up a new one on a reload."""

    loading: LoadOptions
    asked: Asked
    skip_bad_rows: bool = False
    as_flags: bool = field(default_factory=spells_flags)  # as the caller's messages do

    @classmethod
    def of(cls, keywords: Mapping[str, Any], skip_bad_rows: bool = False) -> "Job":
        if unknown := keywords.keys() - (known := (*_LOADING, *OPTIONS)):
            raise OptionError(f"`{min(unknown)}` is no option of scoring. Use: {', '.join(known)}.")
        loading = LoadOptions(**{name: keywords[name] for name in _LOADING if name in keywords})
        return cls(loading, asked_among(keywords), skip_bad_rows)

    def open(self, bundle: Bundle) -> ScorePlan:
        early_exit = exits_early(bundle.manifest, self.asked)
        engine = open_engine(bundle, self.loading._replace(early_exit=early_exit))
        return plan_for(engine, self.asked)

    def on(self, device: str, threads: int) -> "Job":
        return replace(self, loading=self.loading._replace(device=device, threads=threads))
