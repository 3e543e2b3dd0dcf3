"""HTTP connections that no client can hold for long, for which uvicorn has no setting."""

import asyncio
import sys
import time
from typing import Any, cast

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_SECONDS = 30  # to send the headers, to send the body, and to read the answer
STOPPING_SECONDS = 3  # the same, once the server has been told to stop
_MOST_CONNECTIONS = 512
_LOOK_SECONDS = 1
_LARGE_WRITE = 2**16


def most_connections() -> int:
    """Half of the descriptors, since some are accepted before others can be closed."""
    if sys.platform == "win32":
        return _MOST_CONNECTIONS
    import resource

    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST_CONNECTIONS if files < 0 else min(_MOST_CONNECTIONS, files // 2)


class Connection(H11Protocol):
    """The faster httptools puts no bound on headers, and loses the body of a request that offers
    HTTP/2, as Java's client does by default."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._writes = _JoinedWrites(transport, self.conn)
        self.app_state = {"abort": transport.abort, "is_gone": transport.is_closing}
        self._patience = CLIENT_SECONDS
        self._waiting: tuple[str | None, Any] = "headers", None
        self._since = time.monotonic()
        self._timer = self.loop.call_later(_LOOK_SECONDS, self._look)
        if len(self.connections) >= most_connections():
            others = cast(set[Connection], self.connections)
            waiting = [each for each in others if each._waits_for()]
            if oldest := min(waiting, key=lambda each: each._since, default=None):
                self.connections.discard(oldest)
                oldest.transport.abort()
        super().connection_made(cast(asyncio.Transport, self._writes))

    def data_received(self, data: bytes) -> None:
        if not self._writes.is_lingering:
            super().data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._patience, self._since = STOPPING_SECONDS, time.monotonic()
        super().shutdown()

    def _waits_for(self) -> str | None:
        """What its client has yet to do. None while the work is the server's."""
        what: str | None
        if self.transport.get_write_buffer_size():
            what = "reading"
        elif self.conn.their_state is h11.IDLE:
            what = "headers" if self.timeout_keep_alive_task is None else "idle"
        else:
            what = "body" if self.conn.their_state is h11.SEND_BODY else None
        if self._waiting != (what, self.cycle):
            self._waiting, self._since = (what, self.cycle), time.monotonic()
        return what

    def _look(self) -> None:
        self._timer = self.loop.call_later(_LOOK_SECONDS, self._look)
        # A slow body first gets its 408, and uvicorn closes an idle connection.
        is_waiting = self._waits_for() not in (None, "idle")
        if is_waiting and time.monotonic() - self._since > self._patience:
            self.transport.abort()


class _JoinedWrites:
    """uvicorn writes the headers and then the body, which would wake the client twice."""

    def __init__(self, transport: asyncio.Transport, exchange: h11.Connection) -> None:
        self._transport = transport
        self._exchange = exchange
        self._unsent: list[bytes] = []
        self.is_lingering = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._send)
        self._unsent.append(data)
        if len(data) >= _LARGE_WRITE:  # so that a client which does not read pauses the next
            self._send()

    def close(self) -> None:
        self._send()
        if self._exchange.their_state is h11.SEND_BODY and not self._transport.is_closing():
            # To close on a body that still arrives would reset it, and so lose the refusal.
            self.is_lingering = True
            self._transport.resume_reading()
        else:
            self._transport.close()

    def _send(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if data and not self._transport.is_closing():
            self._transport.write(data)
