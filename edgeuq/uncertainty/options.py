"""What a caller asks of scoring. `runtime/plan.py` resolves it against a bundle."""

import json
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any
from urllib.parse import parse_qsl, urlencode

from edgeuq.errors import OptionError
from edgeuq.spelling import option
from edgeuq.uncertainty.samplers import Sampling

# The most that may be missed of each label: a mapping, or its pairs.
MissLimits = Mapping[Any, float] | Iterable[tuple[Any, float]]
# The widest interval that is accepted: one for every target, or as for misses.
WidthLimits = float | MissLimits


@dataclass(frozen=True)
class ScoreOptions:
    """Each field is the argument of `Predictor.score` with the same name."""

    sampling: Sampling = field(default_factory=Sampling)
    measure: str | None = None
    raw: bool = False
    coverage: float | None = None
    max_error: float | None = None
    keep_top: bool = False
    max_miss: MissLimits | None = None  # kept as a tuple of pairs
    max_novelty: float | None = None
    top_classes: int | None = None
    max_width: WidthLimits | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_miss", miss_pairs(self.max_miss))
        object.__setattr__(self, "max_width", width_limits(self.max_width))
        if self.max_width is not None and self.coverage is None:
            raise OptionError(
                f"{option('--max-width')} limits the intervals that {option('--coverage')} gives "
                f"a regression. Add {option('--coverage')}."
            )
        levels = {
            "--coverage": self.coverage,
            "--max-error": self.max_error,
            "--max-novelty": self.max_novelty,
        }
        for flag, level in levels.items():
            if level is not None:
                check_share(flag, level)
        if self.raw and self.decides:
            raise OptionError(
                f"{option(self.decides[0])} needs the calibration that {option('--raw')} turns "
                "off. Drop one."
            )
        check_top_classes(self.top_classes)
        if self.keep_top and self.coverage is None:
            raise OptionError(
                f"{option('--keep-top')} changes the sets that {option('--coverage')} gives. Add "
                f"{option('--coverage')}."
            )
        if self.sampling.masks != "stratified" and not self.raw:
            raise OptionError("Calibrations are for stratified masks only. Add raw=True.")

    @property
    def decides(self) -> tuple[str, ...]:
        """The flags that ask for what only a calibration can give."""
        asked = {
            "--coverage": self.coverage,
            "--max-error": self.max_error,
            "--max-miss": self.max_miss,
        }
        return tuple(flag for flag, level in asked.items() if level is not None)

    def as_text(self, is_random: bool) -> str:
        """Those that are set, as in a URL's query: `method=softmax&max_miss.fault=0.05`."""
        unused = ("sampling", "masks", *(() if is_random else ("k", "seed")))
        pairs: list[tuple[str, Any]] = []
        for name, setting in (vars(self.sampling) | vars(self)).items():
            if isinstance(setting, tuple):
                pairs += [(f"{name}.{label}", limit) for label, limit in setting]
            elif setting and name not in unused:
                pairs.append((name, "true" if setting is True else setting))
        return urlencode(pairs)


def options_in(text: str) -> dict[str, Any]:
    """The keywords that `ScoreOptions.as_text` wrote."""
    options: dict[str, Any] = {}
    for key, written in parse_qsl(text):
        name, has_label, label = key.partition(".")
        try:
            setting = written if name in ("method", "measure") else json.loads(written)
            options[name] = {**options.get(name, {}), label: setting} if has_label else setting
        except (ValueError, TypeError, RecursionError) as error:
            raise OptionError(
                f"{text[:80]!r} is no policy. Give the results as edgeuq wrote them."
            ) from error
    return options


def miss_pairs(limits: MissLimits | None) -> tuple[tuple[str, float], ...] | None:
    """In a form that can be hashed, with each label as it would be written. None for no limit."""
    if limits is None:
        return None
    try:
        given = limits.items() if isinstance(limits, Mapping) else limits
        pairs = tuple((str(label), limit) for label, limit in given)
    except (TypeError, ValueError) as error:
        raise OptionError(
            f'`max_miss` takes a limit for each label, such as {{"fault": 0.05}}, not {limits!r}.'
        ) from error
    for _, limit in pairs:
        check_share("--max-miss", limit)
    return pairs or None


def width_limits(limits: WidthLimits | None) -> float | tuple[tuple[str, float], ...] | None:
    """In a form that can be hashed."""
    if limits is None:
        return None
    if isinstance(limits, Mapping | tuple) and limits:
        with suppress(TypeError, ValueError):
            return tuple((str(name), _width(each)) for name, each in dict(limits).items())
    return _width(limits)


def _width(limit: Any) -> float:
    if not (isinstance(limit, Real) and 0 < float(limit) < math.inf):
        raise OptionError(
            f"{option('--max-width')} takes a width above 0, or one for each target, not {limit!r}."
        )
    return float(limit)


def check_top_classes(count: int | None) -> None:
    if count is not None and not (isinstance(count, Integral) and count >= 1):
        raise OptionError(
            f"{option('--top-classes')} must be a whole number from 1 up, not {count!r}."
        )


def check_share(flag: str, level: float) -> None:
    if not (isinstance(level, float | Real) and 0 < level < 1):
        raise OptionError(f"{option(flag)} must lie above 0 and below 1, not {level!r}.")


def check_choice(flag: str, chosen: str, choices: Collection[str]) -> None:
    if chosen not in choices:
        raise OptionError(f"{option(flag)} must be one of {', '.join(choices)}, not {chosen!r}.")
