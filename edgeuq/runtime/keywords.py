"""The keywords of `edgeuq.load` and `Predictor.score`, for whatever takes the same options."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from edgeuq.errors import OptionError
from edgeuq.runtime.engine.opening import LoadOptions
from edgeuq.uncertainty.options import ScoreOptions
from edgeuq.uncertainty.samplers import Sampling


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
