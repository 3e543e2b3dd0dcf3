"""Letting a request in only while there is room for it, so that memory and waiting are bounded."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import anyio
from starlette.requests import ClientDisconnect, Request

from edgeuq.serve import asking
from edgeuq.serve.asking import Refusal

_RESERVED_AT_ONCE = 2**16


class Room:
    """So many of something, shared by the requests in flight. Only the event loop uses it."""

    def __init__(self, size: int, unit: str) -> None:
        self._size, self._unit = size, unit
        self.used = 0

    @contextmanager
    def taking(self, amount: int) -> Iterator[None]:
        if self.used + amount > self._size:
            raise Refusal(
                429, f"The queue is full: it holds {self._size:,} {self._unit}. Try again shortly."
            )
        self.used += amount
        try:
            yield
        finally:
            self.used -= amount


class Admission:
    def __init__(self) -> None:
        self.requests = Room(asking.QUEUE_REQUESTS, "requests")
        self.rows = Room(asking.QUEUE_ROWS, "rows")
        self._bytes = Room(asking.QUEUE_BYTES, "bytes")

    async def body(self, request: Request, held: ExitStack) -> bytes:
        """What its headers rule out is refused before any of it is read."""
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise Refusal(415, "The body is compressed. Send it as it is.")
        _check_size(reserved := int(request.headers.get("content-length", 0)))
        held.enter_context(self.requests.taking(1))
        held.enter_context(self._bytes.taking(reserved))
        content = bytearray()
        try:
            with anyio.fail_after(asking.BODY_SECONDS):
                async for chunk in request.stream():
                    content += chunk
                    _check_size(len(content))
                    if len(content) > reserved:  # a body in chunks states no length
                        more = max(len(content) - reserved, _RESERVED_AT_ONCE)
                        held.enter_context(self._bytes.taking(more))
                        reserved += more
        except (TimeoutError, ClientDisconnect) as error:
            raise Refusal(
                408, f"The body did not arrive within {asking.BODY_SECONDS} s. Send it again."
            ) from error
        return bytes(content)


def _check_size(size: int) -> None:
    if size > asking.MOST_BYTES:
        raise Refusal(
            413, f"A request may hold {asking.MOST_BYTES:,} bytes. Send fewer or smaller rows."
        )
