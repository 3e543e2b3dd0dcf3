"""What Python 3.11 and 3.12 added to the library. JetPack 6 ships Python 3.10.

Before Python 3.12, `functools.cached_property` takes one lock for all instances, which costs more
than a small field does and makes threads that share a predictor wait for each other.
"""

import csv
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, Literal

_BLOCK_BYTES = 2**18
_FOR_NUL = "\ud800"  # half of a surrogate pair, which no decoded text holds

if TYPE_CHECKING:
    from functools import cached_property
else:

    class cached_property:
        def __init__(self, compute: Callable[[Any], Any]) -> None:
            self._compute = compute
            self._name = compute.__name__

        def __get__(self, instance: Any, owner: type | None = None) -> Any:
            if instance is None:
                return self
            value = instance.__dict__[self._name] = self._compute(instance)
            return value


__all__ = ["cached_property"]


@contextmanager
def catch_warnings(
    *,
    record: bool = False,
    action: Literal["always", "error", "ignore"] | None = None,
    category: type[Warning] = Warning,
) -> Iterator[list[warnings.WarningMessage]]:
    with warnings.catch_warnings(record=record) as caught:
        if action is not None:
            warnings.simplefilter(action, category)
        yield [] if caught is None else caught


def csv_reader(lines: Iterable[str], **dialect: Any) -> Iterator[list[str]]:
    """It takes a NUL as any other character."""
    if sys.version_info >= (3, 11):
        return csv.reader(lines, **dialect)
    rows = csv.reader((line.replace("\0", _FOR_NUL) for line in lines), **dialect)
    return ([cell.replace(_FOR_NUL, "\0") for cell in row] for row in rows)


def file_digest(file: BinaryIO, digest: "hashlib._Hash | hashlib.blake2b") -> bytes:
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.digest()
