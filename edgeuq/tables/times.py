"""A recording's column of times, as seconds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import Any

import numpy as np

from edgeuq.arrays import Array
from edgeuq.tables.columns import fold, named_column, only_column, usual_columns
from edgeuq.tables.numbers import as_number

_UNITS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_STEMS = ("time", "timestamp", "datetime", "date", "t", "ts", "seconds", "elapsed", "epoch")
_UNIT_OF_NAME = {stem + unit: size for stem in _STEMS for unit, size in _UNITS.items()}
_UNIT_OF_NAME |= {f"{stem}({unit})": size for stem in _STEMS for unit, size in _UNITS.items()}
_UNIT_OF_NAME["ts"] = 1.0
_DAY, _SERIAL_DAYS = 86_400, (25_000, 75_000)  # as a spreadsheet counts the years around now
_LATEST = 1e11  # in seconds since 1970. A larger number counts smaller units.


def time_column(names: Sequence[str], named: str | None, channels: Sequence[str]) -> str | None:
    if named:
        return names[named_column(names, named, "--time-column")]
    found = usual_columns(names, _UNIT_OF_NAME.keys() - set(map(fold, channels)))
    return names[only_column(names, found, "time", "--time-column")] if found else None


def as_seconds(cells: Sequence[Any], name: str) -> Array:
    """NaN for a cell that is neither a number nor a time in ISO 8601."""
    unit = _UNIT_OF_NAME.get(fold(name), 1.0)
    is_date = fold(name) in ("date", "datetime")
    return np.array([_seconds(cell, unit, is_date) for cell in cells], np.float64)


def _seconds(cell: Any, unit: float, is_date: bool) -> float:
    if (number := as_number(text := str(cell).strip())) is not None:
        number *= _DAY if is_date and _SERIAL_DAYS[0] < number < _SERIAL_DAYS[1] else unit
        while _LATEST < number < math.inf:
            number /= 1000
        return number if math.isfinite(number) else math.nan
    text = text.replace("/", "-") if text[4:5] == "/" else text  # the year comes first
    whole, point, rest = text.removesuffix("Z").partition(".")
    zone = rest.lstrip("0123456789")  # Python 3.10 reads only 3 or 6 decimals
    with suppress(ValueError):
        moment = datetime.fromisoformat(
            f"1970-01-01 {whole}{zone}" if whole[2:3] == ":" else whole + zone
        )
        fraction = float(f"0{point}{rest.removesuffix(zone)}")
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp() + fraction
    return math.nan
