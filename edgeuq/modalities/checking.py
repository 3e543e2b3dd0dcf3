"""Checking rows in memory one by one, so that the good ones can be scored without the bad."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from edgeuq.errors import BadRowError
from edgeuq.tables import Inputs


class SomeRowsBad(BadRowError):
    """Reads as the first bad row's error. It also holds every other's, and the good rows."""

    def __init__(self, reasons: Mapping[int, str], good: Inputs) -> None:
        super().__init__(min(reasons), reasons[min(reasons)])
        self.reasons = reasons
        self.good = good


def each_checked(rows: Iterable[Any], check: Callable[[int, Any], Any]) -> list[Any]:
    """What `check` makes of each position and row. It refuses one with a `BadRowError`."""
    good: list[Any] = []
    reasons: dict[int, str] = {}
    for position, row in enumerate(rows):
        try:
            good.append(check(position, row))
        except BadRowError as error:
            reasons[position] = error.reason
    if reasons:
        raise SomeRowsBad(reasons, good)
    return good
