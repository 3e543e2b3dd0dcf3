"""Which options of reading a message may offer: only those that its reader can give."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_OFFERED: ContextVar[Collection[str] | None] = ContextVar("offered", default=None)


def is_offered(flag: str) -> bool:
    """In Python, `ReadOptions` has them all."""
    flags = _OFFERED.get()
    return flags is None or flag in flags


@contextmanager
def offering(flags: Collection[str]) -> Iterator[None]:
    token = _OFFERED.set(flags)
    try:
        yield
    finally:
        _OFFERED.reset(token)
