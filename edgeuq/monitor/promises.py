"""The promises that labels can test, as a result's `policy` states them."""

from collections.abc import Iterator
from typing import NamedTuple

from edgeuq.uncertainty.options import options_in


class Promise(NamedTuple):
    what: str
    name: str  # it reads: 3% of `name`
    limit: float
    label: str = ""
    # Whether only accepted rows can count against it.
    is_of_accepted: bool = True


def promises_in(policy: str) -> Iterator[Promise]:
    options = options_in(policy)
    if "max_error" in options:
        yield Promise("max-error", "accepted answers are wrong", options["max_error"])
    for label, limit in options.get("max_miss", {}).items():
        yield Promise("max-miss", f"the rows that are {label} are missed", limit, label)
    if "coverage" in options:
        has_width = "max_width" in options
        name = f"{'accepted ' * has_width}rows are not covered"
        yield Promise("coverage", name, round(1 - options["coverage"], 9), "", has_width)
