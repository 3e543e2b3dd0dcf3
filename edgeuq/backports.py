"""What Python 3.11 and 3.12 added to the library. JetPack 6 ships Python 3.10.

Before Python 3.12, `functools.cached_property` takes one lock for all instances, which costs more
than a small field does and makes threads that share a predictor wait for each other.
"""

import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

_BLOCK_BYTES = 2**18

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


def file_digest(file: BinaryIO, digest: "hashlib._Hash | hashlib.blake2b") -> bytes:
    while block := file.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.digest()
