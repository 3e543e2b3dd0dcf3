"""A job's options, which open the same plan in this process or on any worker."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from edgeuq.bundle import Bundle
from edgeuq.errors import OptionError
from edgeuq.runtime.loader import LoadOptions, open_engine
from edgeuq.runtime.plan import ScorePlan, make_plan
from edgeuq.spelling import spells_flags
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling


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


def options_from(keywords: Mapping[str, Any]) -> tuple[LoadOptions, ScoreOptions]:
    """Each goes to the field of its name, so a new option needs nothing here."""
    names = [
        LoadOptions._fields,
        [each.name for each in dataclasses.fields(Sampling) if each.name != "early_exit"],
        [each.name for each in dataclasses.fields(ScoreOptions) if each.name != "sampling"],
    ]
    known = [name for group in names for name in group]
    if unknown := keywords.keys() - known:
        raise OptionError(f"`{min(unknown)}` is no option of scoring. Use: {', '.join(known)}.")
    loading, sampling, scoring = ({n: keywords[n] for n in own if n in keywords} for own in names)
    return LoadOptions(**loading), ScoreOptions(Sampling(**sampling), **scoring)
