"""How figures are written. Tables, legends and sentences all ask here, so that they agree."""

import math
from dataclasses import dataclass

from edgeuq.bench.results import Estimate

# Shares that a user compares with a limit, which is given in percent too.
_PERCENTS = {"coverage", "interval_coverage", "deferred", "accepted_error"}
_MOST_DECIMALS = 6


@dataclass(frozen=True)
class Written:
    """An estimate as text."""

    value: str
    low: str
    high: str
    radius: str  # the longer side of the interval


def written(metric: str, figure: Estimate) -> Written:
    radius = max(figure.high - figure.value, figure.value - figure.low)
    if metric in _PERCENTS:
        ends = (percent(figure.value), percent(figure.low), percent(figure.high))
        return Written(*ends, f"{100 * radius:.1f}")
    numbers = (figure.value, figure.low, figure.high)
    style = _style(max(map(abs, numbers)))
    value, low, high = (format(number, style) for number in numbers)
    radius_text = format(radius, style)
    return Written(value, low, high, radius_text[1:] if radius_text[:2] == "0." else radius_text)


def percent(share: float) -> str:
    """One row in ten thousand is not none."""
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def limit_text(level: float) -> str:
    """A level that a user types, which must not be rounded."""
    return f"{100 * level:g}%"


def milliseconds(value: float) -> str:
    """About three significant digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2 if value >= 1 else 3}f}"


def _style(size: float) -> str:
    """At least two significant digits, since a regression's figures are in the target's units."""
    if size >= 1000:
        return ",.0f"
    decimals = max(3, 1 - math.floor(math.log10(size))) if size else 3
    return f".{decimals}f" if decimals <= _MOST_DECIMALS else ".1e"
