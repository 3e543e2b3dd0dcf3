"""What an export had to assume, because neither the source nor the user said."""

from collections.abc import Iterable
from typing import NamedTuple

from edgeuq.spelling import option, spelling_flags


class Assumption(NamedTuple):
    what: str  # such as "one label a row"
    flag: str = "--preprocess"  # that changes it
    value: str | None = None
    keys: str = ""  # of --preprocess, such as '"mean" and "std"'

    def __str__(self) -> str:
        keys = f"{self.keys} in " if self.keys else ""
        return f"{self.what}; change that with {keys}{option(self.flag, self.value)}"


def as_source_entry(assumed: Iterable[Assumption]) -> dict[str, str]:
    """For the manifest's `source`, which `edgeuq info` prints."""
    with spelling_flags():
        lines = "\n".join(dict.fromkeys(map(str, assumed)))
    return {"assumed": lines} if lines else {}
